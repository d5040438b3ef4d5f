"""Where the cluster's files are, and which addresses and nodes it has."""

import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Kept from one cluster to the next.
CACHE = ROOT / ".cache"
TOOLS = CACHE / "tools"
LAST_LOGS = CACHE / "cluster-logs"
# Removed with the cluster.
STATE = ROOT / ".cluster"
LOGS = STATE / "logs"
PKI = STATE / "pki"
RUN = STATE / "run"
SHARED = STATE / "shared"
IMAGE_STORE = STATE / "image-store"

CONTROL_PLANE = "10.200.0.1"
# The same names as CONTROL_PLANE serves, but cached for 30 s, as on GKE.
CACHING_DNS = "10.200.0.2"
NODE_RANGE = "10.200.0.0/24"
POD_RANGE = "10.244.0.0/16"
SERVICE_RANGE = "10.96.0.0/16"
API_SERVICE = "10.96.0.1"

CHIPS_PER_NODE = 4
TPU_POOL_LABELS = {
    "cloud.google.com/gke-tpu-accelerator": "tpu-v5-lite-podslice",
    "cloud.google.com/gke-tpu-topology": "4x4",
    "cloud.google.com/gke-nodepool": "v5e-16",
}


@dataclass(frozen=True)
class Node:
    name: str
    number: int
    tpu: bool

    @property
    def address(self):
        return f"10.200.0.{10 + self.number}"

    @property
    def pod_range(self):
        return f"10.244.{self.number}.0/24"

    @property
    def folder(self):
        return STATE / "nodes" / self.name

    @property
    def labels(self):
        return TPU_POOL_LABELS if self.tpu else {"cloud.google.com/gke-nodepool": "default"}


TPU_NODES = [Node(f"tpu-{n}", n, tpu=True) for n in range(1, 5)]
NODES = {node.name: node for node in [Node("plain", 0, tpu=False), *TPU_NODES]}


def kubeconfig(user):
    return PKI / f"{user}.kubeconfig"


def environment():
    """What a command needs to reach this cluster, and no other."""
    folders = [TOOLS / "bin", Path(sys.executable).parent, "/usr/sbin:/usr/bin:/sbin:/bin"]
    return {
        "PATH": ":".join(map(str, folders)),
        "KUBECONFIG": str(kubeconfig("admin")),
        "KUBECACHEDIR": str(STATE / "kubectl"),
        **{f"HELM_{kind}_HOME": str(STATE / "helm") for kind in ("CACHE", "CONFIG", "DATA")},
        "TPU_SKIP_MDS_QUERY": "1",
    }
