"""Finds the cluster and the credentials, as kubectl does."""

import os
from dataclasses import dataclass
from pathlib import Path

import yaml
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.config import config_exception, incluster_config
from kubernetes.client.configuration import Configuration as Loaded
from kubernetes.config.config_exception import ConfigException
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

from spmdjob.errors import ClusterError, Invalid, NoCluster

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_SETTINGS = ("host", "ssl_ca_cert", "cert_file", "key_file", "verify_ssl", "tls_server_name")


@dataclass(frozen=True)
class Login:
    configuration: Configuration
    namespace: str


def log_in(kubeconfig: str | None, context: str | None) -> Login:
    """This runs the user's credential plugin, so it also renews a token."""
    paths = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    configuration = Configuration()
    configuration.connection_pool_maxsize = 0  # No limit: each followed log holds a connection.
    if any(os.path.isfile(os.path.expanduser(path)) for path in paths.split(os.pathsep)):
        try:
            return Login(configuration, _load(paths, context, configuration))
        except (
            ConfigException,
            OSError,
            yaml.YAMLError,
            AttributeError,
            TypeError,
            ValueError,
        ) as error:
            raise ClusterError(f"cannot use the kubeconfig {paths}: {error}") from None
    if kubeconfig or context or "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise NoCluster(
            f"there is no kubeconfig at {paths}; set KUBECONFIG, or run the job here with --local, "
            "or name its machines with --ssh"
        )
    try:
        incluster_config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
        return Login(configuration, _POD_NAMESPACE.read_text().strip())
    except (config_exception.ConfigException, OSError) as error:
        raise ClusterError(f"there is no kubeconfig, and no token in this pod: {error}") from None


def _load(paths: str, context: str | None, configuration: Configuration) -> str:
    """Returns the namespace. By the blocking client's loader, which knows more of the plugins'
    protocol than the asynchronous one."""
    merger = KubeConfigMerger(paths)  # type: ignore[no-untyped-call]
    # The library would take the last file's, and so perhaps another cluster than kubectl's.
    currents = (file.get("current-context") for file in merger.config_files.values())
    context = context or next(filter(None, currents), None)
    known = [entry["name"] for entry in merger.config["contexts"]]
    if context not in known:
        problem = f"no context named {context}" if context else "no current context"
        raise Invalid(f"{paths} has {problem}; give --context one of: {', '.join(known)}")
    loader = KubeConfigLoader(merger.config, context, config_base_path=None)  # type: ignore[no-untyped-call]
    chosen = loader.current_context["context"]
    users = {entry["name"]: entry.safe_get("user") or {} for entry in merger.config["users"].value}
    user = users.get(chosen.get("user"), {})
    if any(field == "as" or field.startswith("as-") for field in user):
        raise Invalid(f"the context {context} impersonates a user, which spmdjob cannot do")

    loaded = Loaded()
    loader.load_and_set(loaded)  # type: ignore[no-untyped-call]
    # The library logs a plugin's failure, and goes on as nobody.
    if "exec" in user and not (loaded.api_key or loaded.cert_file):
        raise ClusterError(
            f"{user['exec']['command']} gave no credentials for the context {context}; "
            "install it, or log in again"
        )
    for name in _SETTINGS:
        setattr(configuration, name, getattr(loaded, name))
    for token in loaded.api_key.values():  # Under a name that differs between releases.
        configuration.api_key["BearerToken"] = token
    configuration.proxy = getattr(loader, "proxy", None)
    return str(chosen.get("namespace") or "default")
