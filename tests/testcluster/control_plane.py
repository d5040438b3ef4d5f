"""The first program in the cluster's namespaces: the network, the control plane and the nodes."""

import json
import os
import socket

from tests.testcluster import cgroups, pki
from tests.testcluster.commands import flags, module, retry, run, start_daemon
from tests.testcluster.layout import (
    CACHING_DNS,
    CHIPS_PER_NODE,
    CONTROL_PLANE,
    LOGS,
    NODES,
    PKI,
    SERVICE_RANGE,
    STATE,
    TPU_NODES,
    kubeconfig,
)

READY = STATE / "ready"
# The operator's requests as the API server saw them, but for those on its Lease.
AUDIT_LOG = LOGS / "audit"
_ETCD = "http://127.0.0.1:2379"


def main():
    cgroups.join_for_memory("control-plane")
    socket.sethostname("control-plane")
    _make_network()
    pki.create()
    _start_api_server()
    _start_controllers()
    for name in NODES:
        start_daemon(name, *module(".node", "boot", name))
    _start_dns()
    _await_nodes()
    READY.touch()
    os.execvp("sleep", ["sleep", "infinity"])


def _make_network():
    resolver = STATE / "resolv.conf"
    resolver.write_text(f"nameserver {CONTROL_PLANE}\n")
    run("mount", "--bind", resolver, "/etc/resolv.conf")
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    # A bridge otherwise takes the lowest address of its ports, and changes it as nodes come.
    commands = ["link set lo up", "link add br0 address 02:00:00:00:00:01 type bridge"]
    commands += [f"address add {ip}/24 dev br0" for ip in (CONTROL_PLANE, CACHING_DNS)]
    run("ip", "-batch", "-", input="\n".join([*commands, "link set br0 up"]))
    for node in NODES.values():
        outside = [
            f"netns add {node.name}",
            f"link add {node.name} type veth peer name eth0 netns {node.name}",
            f"link set {node.name} master br0 up",
            f"route add {node.pod_range} via {node.address}",
        ]
        inside = [f"address add {node.address}/24 dev eth0", "link set lo up", "link set eth0 up"]
        inside += [f"route add {n.pod_range} via {n.address}" for n in NODES.values() if n != node]
        # With no default route, kube-proxy's rules would never see a packet for a Service.
        inside += [f"route add {SERVICE_RANGE} dev eth0"]
        run("ip", "-batch", "-", input="\n".join(outside))
        run("ip", "-netns", node.name, "-batch", "-", input="\n".join(inside))


def _start_api_server():
    etcd = flags(
        data_dir=STATE / "etcd",
        listen_client_urls=_ETCD,
        advertise_client_urls=_ETCD,
        listen_peer_urls="http://127.0.0.1:2380",
        unsafe_no_fsync="true",
        logger="zap",
    )
    start_daemon("etcd", "etcd", *etcd)
    server = flags(
        etcd_servers=_ETCD,
        bind_address=CONTROL_PLANE,
        advertise_address=CONTROL_PLANE,
        cert_dir=PKI,
        tls_cert_file=pki.certificate("apiserver"),
        tls_private_key_file=pki.key("apiserver"),
        client_ca_file=pki.CA,
        authorization_mode="Node,RBAC",
        enable_admission_plugins="NodeRestriction,OwnerReferencesPermissionEnforcement",
        service_cluster_ip_range=SERVICE_RANGE,
        service_account_issuer="https://kubernetes.default.svc",
        service_account_key_file=pki.certificate("service-accounts"),
        service_account_signing_key_file=pki.key("service-accounts"),
        kubelet_client_certificate=pki.certificate("admin"),
        kubelet_client_key=pki.key("admin"),
        kubelet_certificate_authority=pki.CA,
        kubelet_preferred_address_types="InternalIP",
        audit_policy_file=_audit_policy(),
        audit_log_path=AUDIT_LOG,
        audit_log_maxsize=10_000,
    )
    start_daemon("apiserver", "kube-apiserver", *server)
    retry("kubectl", "get", "--raw", "/readyz")


def _audit_policy():
    rules = [
        {"level": "None", "resources": [{"group": "coordination.k8s.io"}]},
        {"level": "Metadata", "userGroups": ["system:serviceaccounts:spmdjob-system"]},
    ]
    policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}
    path = STATE / "audit.json"
    path.write_text(json.dumps(policy | {"omitStages": ["RequestReceived", "ResponseStarted"]}))
    return path


def _start_controllers():
    def start(program, **settings):
        common = flags(kubeconfig=kubeconfig(program), leader_elect="false", secure_port=0)
        start_daemon(program, program, *common, *flags(**settings))

    start(
        "kube-controller-manager",
        use_service_account_credentials="true",
        service_account_private_key_file=pki.key("service-accounts"),
        root_ca_file=pki.CA,
        flex_volume_plugin_dir=STATE / "flex",
        node_monitor_period="2s",
        node_monitor_grace_period="20s",
    )
    start("kube-scheduler")


def _start_dns():
    def server(address, ttl, extra=""):
        return f""".:53 {{
            bind {address}
            errors
            {extra}
            kubernetes cluster.local in-addr.arpa {{
                kubeconfig {kubeconfig("admin")} test
                ttl {ttl}
            }}
        }}
        """

    config = STATE / "Corefile"
    config.write_text(server(CONTROL_PLANE, 1) + server(CACHING_DNS, 30, "cache 30"))
    start_daemon("coredns", "coredns", "-conf", config)


def _await_nodes():
    # On GKE a device plugin advertises the chips. The scheduler and kubelet accept this as well.
    chips = json.dumps({"status": {"capacity": {"google.com/tpu": str(CHIPS_PER_NODE)}}})
    for node in TPU_NODES:
        retry("kubectl", "patch", "node", node.name, "--subresource=status", "--patch", chips)
    retry("kubectl", "wait", "--for=condition=Ready", *(f"node/{name}" for name in NODES))
    allocatable = rf"--for=jsonpath={{.status.allocatable.google\.com/tpu}}={CHIPS_PER_NODE}"
    retry("kubectl", "wait", allocatable, *(f"node/{node.name}" for node in TPU_NODES))
    retry("kubectl", "get", "serviceaccount", "default")


if __name__ == "__main__":
    main()
