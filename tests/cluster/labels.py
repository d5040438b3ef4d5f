"""Changing the labels of nodes that have kubelets.

The scheduler may hear of a change first. The kubelet then refuses a pod that the scheduler has
rightly placed, which costs the job an attempt (kubernetes/kubernetes#133997).
"""

import secrets

from tests.cluster.pools import POOL
from tests.jobs import eventually
from tests.testcluster import images

_MARK = "example.com/relabelled"
_PODS = "/api/v1/namespaces/default/pods"


def in_v5e_8(pool):
    return {POOL: pool, "cloud.google.com/gke-tpu-topology": "2x4"}


def relabel(cluster, labels_by_node):
    """Returns once the kubelets know the labels. A value of None removes its label."""
    mark = secrets.token_hex(4)
    for node, labels in labels_by_node.items():
        change = {"metadata": {"labels": labels | {_MARK: mark}}}
        cluster.send("PATCH", f"/api/v1/nodes/{node}", change)
    for node in labels_by_node:
        eventually(lambda node=node: _knows(cluster, node, mark))


def _knows(cluster, node, mark):
    """A kubelet shows which labels it knows only by the pods that it refuses."""
    unmarked = {"matchExpressions": [{"key": _MARK, "operator": "NotIn", "values": [mark]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [unmarked]}}
    spec = {
        "nodeName": node,
        "affinity": {"nodeAffinity": required},
        "containers": [{"name": "main", "image": images.PAUSE}],
    }
    made = cluster.send("POST", _PODS, {"metadata": {"generateName": "probe-"}, "spec": spec})
    path = f"{_PODS}/{made['metadata']['name']}"
    eventually(lambda: "startTime" in cluster.get(path)["status"], pause=0.02)
    last = cluster.send("DELETE", f"{path}?gracePeriodSeconds=0")
    return last["status"].get("reason") == "NodeAffinity"
