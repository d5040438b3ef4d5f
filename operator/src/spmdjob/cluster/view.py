"""The operator's copy of the cluster: its own pods, and whether each node is ready."""

import math
from collections.abc import Callable

from spmdjob.api.base import Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import parse_time
from spmdjob.cluster.api import Api
from spmdjob.cluster.mirror import Mirror
from spmdjob.gang.manifests import JOB_LABEL, JOB_UID_LABEL
from spmdjob.gang.pod_status import read_pod
from spmdjob.gang.world import Pod


class View:
    def __init__(self, api: Api, on_pod_change: Callable[[str, str], None]) -> None:
        """`on_pod_change` is given the namespace and name of the pod's job."""

        def changed(group: str) -> None:
            namespace, name, _ = group.split("/")
            on_pod_change(namespace, name)

        self._pods = Mirror(api, "/api/v1/pods", JOB_UID_LABEL, _read_pod, changed)
        self._nodes = Mirror(api, "/api/v1/nodes", "", _read_node)
        self.mirrors = (self._pods, self._nodes)

    def pods(self, job: SPMDJob) -> list[Pod]:
        shape = job.spec.shape
        found = self._pods.group(f"{job.metadata.namespace}/{job.name}/{job.metadata.uid}")
        return [
            pod
            for name, pod in found.items()
            if name == pod.id.name(job.name)
            and 0 <= pod.id.slice < shape.slices
            and 0 <= pod.id.host < shape.hosts_per_slice
        ]

    def node_unready_since(self, node: str | None) -> float | None:
        return None if node is None else self._nodes.group("").get(node, -math.inf)


def _read_pod(manifest: Json) -> tuple[str, Pod]:
    metadata = manifest["metadata"]
    labels = metadata["labels"]
    return f"{metadata['namespace']}/{labels[JOB_LABEL]}/{labels[JOB_UID_LABEL]}", read_pod(
        manifest
    )


def _read_node(manifest: Json) -> tuple[str, float | None]:
    for condition in manifest.get("status", {}).get("conditions", []):
        if condition["type"] == "Ready" and condition["status"] != "True":
            return "", parse_time(condition.get("lastTransitionTime", 0))
    return "", None
