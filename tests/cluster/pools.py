"""Node pools that are only Node objects. The real scheduler binds pods to them, but none runs."""

import secrets
import threading
from datetime import UTC, datetime

from spmd.layout.tpus import topology_text
from spmdjob.api.accelerators import tpu_slice

POOL = "cloud.google.com/gke-nodepool"
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"


def _renewal():
    return {"spec": {"renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}}


class Pools:
    def __init__(self, cluster):
        self._cluster = cluster
        self.of_node = {}
        self._alive = set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._stand_in_for_kubelets)
        self._thread.start()

    def add(self, name, accelerator, *, lacking=0, labels=None, taint=None):
        tpu = tpu_slice(accelerator, None, None)
        labels = (labels or {}) | {
            POOL: name,
            "cloud.google.com/gke-tpu-accelerator": tpu.nodes.label,
            "cloud.google.com/gke-tpu-topology": topology_text(tpu.topology),
        }
        room = {"cpu": "200", "memory": "400Gi", "pods": "110", "google.com/tpu": "4"}
        taints = [{"key": key, "effect": "NoSchedule"} for key in ("google.com/tpu", taint) if key]
        # The node controller remembers a name, and would take a new node for one long silent.
        for node in (f"{name}-{secrets.token_hex(4)}" for _ in range(tpu.hosts - lacking)):
            status = {"capacity": room, "conditions": [{"type": "Ready", "status": "True"}]}
            body = {"metadata": {"name": node, "labels": labels}, "spec": {"taints": taints}}
            self._cluster.request("POST", _LEASES, {"metadata": {"name": node}} | _renewal())
            self._cluster.send("POST", "/api/v1/nodes", body | {"status": status})
            self.of_node[node] = name
            self._alive.add(node)

    def nodes(self, name):
        return [node for node, pool in self.of_node.items() if pool == name]

    def remove(self, *nodes):
        for node in nodes:
            self._alive.discard(node)
            self._cluster.request("DELETE", f"/api/v1/nodes/{node}")
            self._cluster.request("DELETE", f"{_LEASES}/{node}")

    def close(self):
        self._stop.set()
        self._thread.join()
        self.remove(*self.of_node)

    def _stand_in_for_kubelets(self):
        """Keep the nodes ready, and confirm the deletion of their pods."""
        beats = 0
        while not self._stop.wait(0.5):
            beats += 1
            for node in self._alive.copy() if beats % 8 == 0 else ():
                self._cluster.request("PATCH", f"{_LEASES}/{node}", _renewal())
            for pod in self._cluster.get("/api/v1/pods?labelSelector=spmdjob.dev/job")["items"]:
                metadata = pod["metadata"]
                if "deletionTimestamp" in metadata and pod["spec"].get("nodeName") in self._alive:
                    path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
                    exactly = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
                    self._cluster.request("DELETE", path, exactly)
