"""Before each attempt: no process starts until every host is up and has nothing left running."""

from spmd_supervisor import wire
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Phase, Status
from spmdjob.gang import cause, restarts
from spmdjob.gang.conditions import in_phase, with_recovery
from spmdjob.gang.manifests import spec_problem
from spmdjob.gang.stopping import PATIENCE_SECONDS
from spmdjob.gang.waiting import running_message, why_waiting
from spmdjob.gang.world import Host, Pod, World


def gather(job: SPMDJob, status: Status, world: World) -> Status:
    if job.spec.suspend:
        left = f"removing {len(world.hosts)} pods" if world.hosts else "no pods are held"
        message = f"{left}; set spec.suspend to false to resume"
        return in_phase(status, Phase.SUSPENDED, "Suspended", message)
    if status.attempt == 0 and not world.hosts:
        if problem := spec_problem(job):
            return in_phase(status, Phase.FAILED, "InvalidSpec", problem)
        # Later on, a pod that was once legal is worth waiting for: the job has work to lose.
        if world.refusal and world.refusal.permanent:
            return in_phase(status, Phase.FAILED, "InvalidSpec", world.refusal.message)

    status = _take_in_losses(job, status, world)
    if status.phase.final:
        return status
    doomed = {pod.id for pod in pods_to_replace(status, world)}
    unready = [i for i, host in world.hosts.items() if i in doomed or not _is_idle(host)]
    if not unready and len(world.hosts) == world.shape.hosts and not backing_off(status, world):
        status = with_recovery(status, not_before=None, replace_all=False, replace_slices=[])
        status = status.model_copy(update={"step": None})
        return in_phase(status, Phase.RUNNING, "Running", running_message(status, world))

    reason, message = why_waiting(job.name, status, world, unready)
    if status.phase is Phase.RESTARTING:
        message = f"{cause.describe(status.failures[-1], job.name)}; {message}"
        return in_phase(status, Phase.RESTARTING, reason, message)
    placed = sum(host.pod.node is not None for host in world.hosts.values()) == world.shape.hosts
    return in_phase(status, Phase.STARTING if placed else Phase.PENDING, reason, message)


def backing_off(status: Status, world: World) -> bool:
    return world.now < (status.recovery.not_before or 0)


def pods_to_replace(status: Status, world: World) -> list[Pod]:
    # Silence counts only while other supervisors answer. Otherwise the fault is the network's.
    reachable = any(host.connected for host in world.hosts.values())

    def must_go(host: Host) -> bool:
        if _is_outdated(host, status) or cause.pod_trouble(host, world.now):
            return True
        if host.connected and host.report is not None:
            return host.report.state != wire.IDLE or host.report.attempt >= status.attempt
        has_run = host.pod.first_attempt < status.attempt
        return has_run and reachable and host.silent_for(world.now) > PATIENCE_SECONDS / 2

    return [host.pod for host in world.hosts.values() if must_go(host)]


def _is_outdated(host: Host, status: Status) -> bool:
    recovery = status.recovery
    listed = recovery.replace_all or host.pod.id.slice in recovery.replace_slices
    return listed and host.pod.first_attempt < status.attempt


def _is_idle(host: Host) -> bool:
    return host.connected and host.pod.running and host.report is not None


def _take_in_losses(job: SPMDJob, status: Status, world: World) -> Status:
    """A pod that is only taken away is made again, and that is all. One that cannot start, or a
    node that takes its slice with it, fails the attempt."""
    failures = []
    for host_id, host in world.hosts.items():
        if notice := cause.platform_notice(host, world.now):
            status = restarts.refund(status, cause.to_failure(notice, host_id, status, world))
        if _is_outdated(host, status) or host.pod.deleted:
            continue
        is_new = host.pod.first_attempt == status.attempt
        takes_its_slice = world.shape.multi_host_tpu and host.node_lost(world.now)
        trouble = cause.pod_trouble(host, world.now)
        if trouble and (takes_its_slice or (is_new and host.pod.ending)):
            failure = cause.to_failure(trouble, host_id, status, world)
            failures.append(failure.model_copy(update={"step": None}))
    first = cause.first_cause(failures, job.spec.restart)
    return restarts.conclude(job, status, world, first) if first else status
