"""One certificate authority, and a certificate and kubeconfig for each component."""

import json

from tests.testcluster.commands import run
from tests.testcluster.layout import API_SERVICE, CONTROL_PLANE, NODES, PKI, kubeconfig

CA = PKI / "ca.crt"


def certificate(name):
    return PKI / f"{name}.crt"


def key(name):
    return PKI / f"{name}.key"


def create():
    PKI.mkdir(mode=0o700)
    _self_signed("ca")
    _self_signed("service-accounts")
    names = f"IP:{CONTROL_PLANE},IP:{API_SERVICE},DNS:kubernetes,DNS:kubernetes.default.svc"
    _issue("apiserver", "/CN=apiserver", names)
    _user("admin", "/O=system:masters/CN=admin")
    for component in ("kube-controller-manager", "kube-scheduler", "kube-proxy"):
        _user(component, f"/CN=system:{component}")
    for node in NODES.values():
        _user(node.name, f"/O=system:nodes/CN=system:node:{node.name}", f"IP:{node.address}")


def _request(name, subject, *options):
    new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
    files = ["-keyout", key(name), "-out", certificate(name)]
    run("openssl", "req", "-x509", "-days", 30, "-subj", subject, *new_key, *files, *options)


def _self_signed(name):
    _request(name, f"/CN={name}", "-addext", "keyUsage=keyCertSign,digitalSignature")


def _issue(name, subject, names=None):
    extensions = ["basicConstraints=CA:FALSE", "extendedKeyUsage=serverAuth,clientAuth"]
    extensions += [f"subjectAltName={names}"] if names else []
    options = [word for extension in extensions for word in ("-addext", extension)]
    _request(name, subject, "-CA", CA, "-CAkey", key("ca"), *options)


def _user(name, subject, names=None):
    _issue(name, subject, names)
    cluster = {"server": f"https://{CONTROL_PLANE}:6443", "certificate-authority": str(CA)}
    user = {"client-certificate": str(certificate(name)), "client-key": str(key(name))}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": name, "user": user}],
    }
    kubeconfig(name).touch(mode=0o600)
    kubeconfig(name).write_text(json.dumps(config))
