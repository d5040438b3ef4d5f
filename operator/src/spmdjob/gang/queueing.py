"""A job's dealings with Kueue, through a Workload that it owns.

Kueue admits and evicts by setting conditions, and does nothing else. After an eviction no other job
is admitted until the owner has ended its pods and given the quota back.
"""

from dataclasses import dataclass
from typing import Literal

from spmdjob.api.base import Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import FIRST_HOST
from spmdjob.api.status import Status, format_time
from spmdjob.gang import manifests, names, scheduling
from spmdjob.gang.scheduling import Site
from spmdjob.gang.world import Queue, World

GROUP = "kueue.x-k8s.io"
API_VERSION = f"{GROUP}/v1beta2"
_PRIORITY_LABEL = f"{GROUP}/priority-class"
# After any other eviction, Kueue decides for itself when the Workload may queue again.
_REQUEUED_AT_ONCE = ("Preempted", "NodeFailures")


@dataclass(frozen=True)
class Step:
    verb: Literal["create", "delete", "update"]
    # To delete, or with the status to store.
    workload: Json | None = None


def queue_name(job: SPMDJob) -> str | None:
    return (job.metadata.labels or {}).get(names.QUEUE_LABEL) or None


def priority_reference(job: SPMDJob) -> Json | None:
    if name := (job.metadata.labels or {}).get(_PRIORITY_LABEL):
        return {"group": GROUP, "kind": "WorkloadPriorityClass", "name": name}
    if name := scheduling.priority_class(job):
        return {"group": "scheduling.k8s.io", "kind": "PriorityClass", "name": name}
    return None


def workload(job: SPMDJob, site: Site, priority: int) -> Json:
    pod = manifests.pod(job.model_copy(update={"status": None}), FIRST_HOST, site)
    # A ClusterQueue often covers only the chips, and would never admit a request for anything else.
    pod["spec"]["initContainers"][0].pop("resources")
    template = {"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]}
    reference = priority_reference(job)
    spec = {
        "queueName": queue_name(job),
        "podSets": [{"name": "main", "count": job.spec.shape.hosts, "template": template}],
        "priority": priority,
        **({"priorityClassRef": reference} if reference else {}),
    }
    manifest = manifests.owned_object(
        job, "Workload", f"spmdjob-{job.name}-{names.job_uid(job)[:8]}"
    )
    manifest["metadata"]["annotations"] = {names.REVISION_ANNOTATION: names.revision(job)}
    return manifest | {"apiVersion": API_VERSION, "spec": spec}


def flavor_names(stored: Json) -> set[str]:
    assignments = stored.get("status", {}).get("admission", {}).get("podSetAssignments", [])
    return {name for assignment in assignments for name in assignment.get("flavors", {}).values()}


def granted(queue: Queue | None) -> list[Json]:
    """Templates to lay over each pod: the flavors' nodes, and what the admission checks ask for."""
    if queue is None or queue.workload is None:
        return []
    flavors = [queue.flavors[name] for name in sorted(flavor_names(queue.workload))]
    updates = [{"nodeSelector": flavor.get("nodeLabels"), **flavor} for flavor in flavors]
    for check in queue.workload["status"].get("admissionChecks", []):
        updates += check.get("podSetUpdates", [])
    return [
        {
            "metadata": {key: update.get(key) for key in ("labels", "annotations")},
            "spec": {key: update.get(key) for key in ("nodeSelector", "tolerations")},
        }
        for update in updates
    ]


def why_queued(job: SPMDJob, queue: Queue) -> str | None:
    stored, queued = queue.workload, f"queued in {queue_name(job)}"
    if stored is None or not _is_current(job, stored):
        return queued
    if _holds(stored, "Evicted") and _holds(stored, "QuotaReserved"):
        return f"evicted from {queue_name(job)}: {_condition(stored, 'Evicted').get('message', '')}"
    if _holds(stored, "Admitted"):
        return None
    if not _holds(stored, "QuotaReserved"):
        said = _condition(stored, "QuotaReserved").get("message")
        return f"{queued}: {said}" if said else queued
    checks = stored["status"].get("admissionChecks", [])
    pending = [f"{c['name']} {c.get('message', '')}" for c in checks if c["state"] != "Ready"]
    return f"{queued}: it has its quota, and waits for the admission check {'; '.join(pending)}"


def next_step(job: SPMDJob, status: Status, world: World) -> Step | None:
    """Quota is given up only once no pod uses it."""
    if world.queue is None or world.queue.problem:
        return None
    stored = world.queue.workload
    empty = all(host.pod.finished for host in world.hosts.values())
    wanted = queue_name(job) and not job.spec.suspend
    if stored is None:
        return Step("create") if wanted and empty and not status.phase.final else None

    def update(*conditions: tuple[str, bool, str, str], **fields: None) -> Step:
        return Step("update", _with_conditions(stored, conditions, fields, world.now))

    if status.phase.final:
        is_news = empty and not _holds(stored, "Finished")
        return update(("Finished", True, status.phase, status.message)) if is_news else None
    if not (wanted and _is_current(job, stored)):
        return Step("delete", stored) if empty else None
    if _holds(stored, "Evicted") and _holds(stored, "QuotaReserved") and empty:
        eviction = _condition(stored, "Evicted")
        reason, message = eviction["reason"], eviction.get("message", "")
        return update(
            ("QuotaReserved", False, "Pending", message),
            ("Admitted", False, "NoReservation", "The workload has no reservation"),
            ("Requeued", reason in _REQUEUED_AT_ONCE, reason, message),
            ("PodsReady", False, "WaitForStart", "The pods have ended"),
            admission=None,
        )
    ready = sum(host.pod.running for host in world.hosts.values()) == world.shape.hosts
    if _holds(stored, "Admitted") and ready != _holds(stored, "PodsReady"):
        reason = "Started" if ready else "WaitForRecovery"
        return update(("PodsReady", ready, reason, f"{'All' if ready else 'Not all'} hosts are up"))
    return None


def _is_current(job: SPMDJob, stored: Json) -> bool:
    revision = stored["metadata"].get("annotations", {}).get(names.REVISION_ANNOTATION)
    same = revision == names.revision(job) and stored["spec"].get("queueName") == queue_name(job)
    return same and not _holds(stored, "Finished")


def _condition(stored: Json, kind: str) -> Json:
    conditions = stored.get("status", {}).get("conditions", [])
    return next((condition for condition in conditions if condition["type"] == kind), {})


def _holds(stored: Json, kind: str) -> bool:
    return _condition(stored, kind).get("status") == "True"


def _with_conditions(
    stored: Json, changes: tuple[tuple[str, bool, str, str], ...], dropped: Json, now: float
) -> Json:
    status = {key: value for key, value in stored.get("status", {}).items() if key not in dropped}
    conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
    for kind, holds, reason, message in changes:
        conditions[kind] = {
            "type": kind,
            "status": str(holds),
            "reason": reason,
            "message": message,
            "lastTransitionTime": format_time(int(now)),
            "observedGeneration": stored["metadata"].get("generation"),
        }
    return stored | {"status": status | {"conditions": list(conditions.values())}}
