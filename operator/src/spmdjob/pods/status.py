"""Reads pods and nodes, as the API server gives them, into the few facts that decisions need."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from spmd_supervisor.__main__ import TOO_OLD
from spmd_supervisor.protocol import wire
from spmdjob.api.base import Json
from spmdjob.api.shape import HostId
from spmdjob.api.status import FailureKind, parse_time
from spmdjob.api.template import GRACE, MAIN, MAX_GRACE_SECONDS
from spmdjob.decide.failures import reasons
from spmdjob.decide.world import Evidence, Instance, Node, Obstacle, Scheduling, Terms
from spmdjob.pods import names
from spmdjob.pods.manifests import PYTHON
from spmdjob.pods.scheduling import tolerates_maintenance

EXPIRED_DEADLINE = 1
TERMS = Terms(
    "pod",
    f"the operator cannot reach {{hosts}} on TCP port {wire.PORT} ({{error}}); if there is a "
    "NetworkPolicy or a service mesh, let the operator's pods through",
)

_UNKNOWN_NODE, _GONE_NODE = Node(), Node(unready_since=-math.inf)
_WORKLOAD = FailureKind.WORKLOAD
_IMAGE_REASONS = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
_MERE_WAITS = {"ContainerCreating", "PodInitializing"}
_DISRUPTIONS = {
    "PreemptionByScheduler": (reasons.PREEMPTED, "preempted by a pod of higher priority"),
    "EvictionByEvictionAPI": (reasons.EVICTED, "evicted, as when a node is drained"),
    "DeletionByTaintManager": (reasons.EVICTED, "evicted by a taint on its node"),
    "DeletionByPodGC": (reasons.NODE_LOST, "its node no longer exists"),
    "TerminationByKubelet": (
        reasons.EVICTED,
        "ended by its node, which is shutting down or is short",
    ),
}
_NO_ROOM = re.compile(r"Insufficient|Too many pods|affinity rules|free ports")
_NO_MATCH = re.compile(r"node affinity/selector|untolerated taint|no nodes available")
# When a node runs short, its kubelet names each container that uses more than it requested. That
# is any container which requested nothing, however little it uses.
_OVER_REQUEST = re.compile(r"(?:request is|exceeds its request of) (\d+(?:\.\d+)?)")
_LOW_ON_MEMORY = "low on resource: memory"
_OVER_LIMIT = re.compile(r"exceed(?:s|ed) [\w ]*limit")


@dataclass(frozen=True, slots=True)
class Pod(Instance):
    """With what bears on how its node is judged."""

    tolerates_maintenance: bool = False
    # When the node controller marked it unready, for an operator that may not read nodes.
    orphaned: float | None = None


def read_node(manifest: Json, pool_label: str) -> Node:
    conditions = manifest.get("status", {}).get("conditions", [])
    unready = [c for c in conditions if c["type"] == "Ready" and c["status"] != "True"]
    taints = manifest.get("spec", {}).get("taints", [])
    labels = manifest["metadata"].get("labels", {})
    return Node(
        parse_time(unready[0].get("lastTransitionTime") or 0) if unready else None,
        labels.get(pool_label, ""),
        maintenance=labels.get(names.MAINTENANCE_LABEL) == names.MAINTENANCE_ONGOING
        or any(taint["key"] == names.MAINTENANCE_TAINT for taint in taints),
    )


def node_under(pod: Pod, nodes: Mapping[str, Node] | None) -> Node:
    """`nodes` is None if they cannot be read."""
    if nodes is None or pod.node is None:
        return _UNKNOWN_NODE if pod.orphaned is None else Node(unready_since=pod.orphaned)
    node = nodes.get(pod.node, _GONE_NODE)
    # A pod that tolerates the taint would only come back to the same node.
    stays = node.maintenance and pod.tolerates_maintenance
    return replace(node, maintenance=False) if stays else node


def read_pod(manifest: Json) -> Pod:
    """Raises KeyError or ValueError if the pod lacks the operator's labels."""
    metadata, spec, status = manifest["metadata"], manifest["spec"], manifest.get("status", {})
    labels, notes = metadata["labels"], metadata.get("annotations", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
    # By name: an injected sidecar may come first.
    main: Json = next((c for c in status.get("containerStatuses", []) if c["name"] == MAIN), {})
    containers = [*status.get("initContainerStatuses", []), *([main] if main else [])]
    finished = status.get("phase") in ("Succeeded", "Failed")
    ending = _ending(status, main, finished=finished)
    disruption = _disruption(conditions.get("DisruptionTarget", {}))
    if ending and ending.reason == reasons.EVICTED:
        own_fault = ending.kind is _WORKLOAD
        disruption = None if own_fault else ending if ending.suspect else disruption
    grace = metadata.get("deletionGracePeriodSeconds", spec.get(GRACE, 30))
    scheduling = conditions.get("PodScheduled", {})
    gated = {"name": names.POOL_GATE} in spec.get("schedulingGates", [])
    return Pod(
        id=HostId(int(labels[names.SLICE_LABEL]), int(labels[names.HOST_LABEL])),
        uid=metadata["uid"],
        first_attempt=int(notes[names.FIRST_ATTEMPT_ANNOTATION]),
        wave=int(notes[names.WAVE_ANNOTATION]),
        revision=notes[names.REVISION_ANNOTATION],
        release=notes.get(names.RELEASE_ANNOTATION),
        scheduling=Scheduling(
            priority=spec.get("priority", 0),
            awaits_pool=gated,
            pool=notes.get(names.POOL_ANNOTATION),
            placed=parse_time(scheduling.get("lastTransitionTime")) if "nodeName" in spec else None,
            unplaceable=scheduling.get("reason") == "Unschedulable"
            and "nominatedNodeName" not in status,
        ),
        tolerates_maintenance=tolerates_maintenance(spec),
        orphaned=_orphaned(conditions, spec),
        created=parse_time(metadata["creationTimestamp"]),
        node=spec.get("nodeName"),
        address=status.get("podIP"),
        running="running" in main.get("state", {}) and not finished,
        finished=finished,
        deleted="deletionTimestamp" in metadata,
        expired=spec.get("activeDeadlineSeconds") == EXPIRED_DEADLINE,
        grace_seconds=min(grace, MAX_GRACE_SECONDS),
        obstacle=None if gated else _obstacle(spec, status, scheduling, containers),
        disruption=disruption,
        ending=ending,
    )


def _orphaned(conditions: dict[str, Json], spec: Json) -> float | None:
    # The kubelet sets these two together. The node controller changes only the one.
    ready = conditions.get("Ready", {})
    silent_kubelet = conditions.get("ContainersReady", {}).get("status") == "True"
    if ready.get("status") == "False" and silent_kubelet and "readinessGates" not in spec:
        return float(parse_time(ready["lastTransitionTime"]))
    return None


def _why_unscheduled(spec: Json, status: Json, scheduling: Json) -> Obstacle:
    """The scheduler names the first test that each node fails, and tests labels before room."""
    said = scheduling.get("message", "").partition(" preemption: ")[0]
    said = said.removesuffix(" no new claims to deallocate,")
    if "nominatedNodeName" in status:
        return Obstacle("Preempting", "must wait for pods of lower priority to end")
    if selector := spec.get("nodeSelector"):
        wanted = ", ".join(f"{key.rpartition('/')[2]}={value}" for key, value in selector.items())
        if _NO_ROOM.search(said):
            return Obstacle("PoolsBusy", f"must wait: the nodes with {wanted} are busy. {said}")
        if _NO_MATCH.search(said):
            words = f"must wait: no usable node pool has {wanted}, unless GKE makes one. {said}"
            return Obstacle("NoSuchPool", words)
    return Obstacle("Unschedulable", f"cannot be scheduled: {said}")


def _obstacle(
    spec: Json, status: Json, scheduling: Json, containers: list[Json]
) -> Obstacle | None:
    # The condition still speaks of a gate for a moment after the last has been lifted.
    just_released = scheduling.get("reason") == "SchedulingGated" and not spec.get(
        "schedulingGates"
    )
    if scheduling.get("status") == "False" and not just_released:
        return _why_unscheduled(spec, status, scheduling)
    for container in containers:
        waiting = container.get("state", {}).get("waiting", {})
        reason, message = waiting.get("reason"), waiting.get("message", "")
        if reason in _IMAGE_REASONS:
            return Obstacle("ImagePull", f"cannot pull the image {container['image']}: {message}")
        if reason and reason not in _MERE_WAITS:
            return Obstacle(reason, f"cannot start its container {container['name']}: {message}")
    return None


def _disruption(condition: Json) -> Evidence | None:
    if condition.get("status") != "True":
        return None
    given = condition.get("reason", "")
    reason, summary = _DISRUPTIONS.get(given, (reasons.EVICTED, f"evicted ({given})"))
    time = parse_time(condition.get("lastTransitionTime"))
    message = condition.get("message", "")
    return Evidence(reason, summary, message, time=time, for_memory=_LOW_ON_MEMORY in message)


def _ending(status: Json, main: Json, *, finished: bool) -> Evidence | None:
    reason, message = status.get("reason"), status.get("message", "")
    if finished and reason:
        seen = Evidence(reason, f"ended by its node: {message}", message)
        if reason == reasons.EVICTED:
            return _eviction(seen)
        return replace(seen, kind=_WORKLOAD) if reason == "DeadlineExceeded" else seen
    if ended := main.get("state", {}).get("terminated"):
        return _container_ending(ended, MAIN, main.get("image", ""))
    if not finished:
        return None
    for container in status.get("initContainerStatuses", []):
        ended = container.get("state", {}).get("terminated", {})
        if ended.get("exitCode"):
            return _container_ending(ended, container["name"], container.get("image", ""))
    return Evidence(reasons.TERMINATED, "its pod ended")


def _eviction(seen: Evidence) -> Evidence:
    seen = replace(seen, for_memory=_LOW_ON_MEMORY in seen.detail)
    requests = [float(number) for number in _OVER_REQUEST.findall(seen.detail)]
    if any(requests) or _OVER_LIMIT.search(seen.detail):
        return replace(seen, kind=_WORKLOAD)
    return replace(seen, suspect=bool(requests))


def _container_ending(ended: Json, name: str, image: str) -> Evidence:
    code, given, detail = ended.get("exitCode", 0), ended.get("reason"), ended.get("message", "")
    kind = _WORKLOAD
    if given == "StartError" and name == MAIN and f'"{PYTHON}"' in detail:
        reason = reasons.NO_PYTHON
        summary = f"the image {image} has no {PYTHON} on its PATH; use one with Python 3.9 or later"
    elif code == TOO_OLD and "needs Python" in detail:
        reason, summary = reasons.NO_PYTHON, detail
    elif given == "OOMKilled":
        reason, summary = given, f"its container {name} was killed for using too much memory"
    elif given in ("ContainerStatusUnknown", "Unknown") or (name == MAIN and code in (0, 143)):
        # The node was restarted, or the supervisor had SIGTERM: it exits for nothing else.
        reason, summary, kind = (
            reasons.TERMINATED,
            "its container was ended",
            FailureKind.INFRASTRUCTURE,
        )
    else:
        reason, summary = reasons.INSTANCE_EXITED, f"its container {name} exited with code {code}"
    return Evidence(
        reason, summary, detail, kind, parse_time(ended.get("finishedAt")), code or None
    )
