"""Before each attempt: no process starts until every host is up and has nothing left running."""

from spmd_supervisor import wire
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Phase, Status
from spmdjob.gang import cause, launching, placement, restarts
from spmdjob.gang.conditions import in_phase, with_recovery
from spmdjob.gang.holds import hold
from spmdjob.gang.manifests import spec_problem
from spmdjob.gang.stopping import PATIENCE_SECONDS
from spmdjob.gang.waiting import backing_off, why_waiting
from spmdjob.gang.world import Host, Pod, World

START_TIMEOUT = "StartTimeout"
INVALID_SPEC = "InvalidSpec"


def gather(job: SPMDJob, status: Status, world: World) -> Status:
    # A job that has run has work to lose, and can be suspended and mended. So it waits instead.
    if not (status.recovery.has_run or world.hosts or job.spec.suspend):
        refused = world.refusal.message if world.refusal and world.refusal.permanent else None
        if problem := refused or spec_problem(job):
            return in_phase(status, Phase.FAILED, INVALID_SPEC, problem)
    if held := hold(job, status, world):
        if not held.phase.final:
            status = with_recovery(status, waiting_since=None).model_copy(
                update={"start_time": None}
            )
        left = "; removing its pods" if world.hosts and not held.phase.final else ""
        return in_phase(status, held.phase, held.reason, held.message + left)

    status = _take_in_losses(job, status, world)
    if status.phase.final:
        return status
    status = _start_the_clocks(placement.move_if_stuck(job, status, world), world)
    doomed = {pod.id for pod in pods_to_replace(status, world)}
    unready = [i for i, host in world.hosts.items() if i in doomed or not host.connected]
    if not unready and len(world.hosts) == world.shape.hosts and not backing_off(status, world):
        status = with_recovery(status, not_before=None, replace_all=False, replace_slices=[])
        status = with_recovery(status, move=None).model_copy(update={"step": None})
        return launching.launch(status, world)

    reason, message = why_waiting(job.name, status, world, unready)
    timeout = job.spec.start_timeout_seconds
    if timeout and world.now > (status.recovery.waiting_since or world.now) + timeout:
        message = f"attempt {status.attempt} did not start within {timeout} s: {message}"
        return in_phase(status, Phase.FAILED, START_TIMEOUT, message)
    if status.phase is Phase.RESTARTING:
        message = f"{cause.describe(status.failures[-1], job.name)}; {message}"
        return in_phase(status, Phase.RESTARTING, reason, message)
    placed = sum(host.pod.node is not None for host in world.hosts.values()) == world.shape.hosts
    return in_phase(status, Phase.STARTING if placed else Phase.PENDING, reason, message)


def _start_the_clocks(status: Status, world: World) -> Status:
    since = status.recovery.waiting_since or max(world.now, status.recovery.not_before or 0)
    status = status.model_copy(update={"start_time": status.start_time or world.now})
    return with_recovery(status, waiting_since=since)


def pods_to_replace(status: Status, world: World) -> list[Pod]:
    # Silence counts only while other supervisors answer. Otherwise the fault is the network's.
    reachable = any(host.connected for host in world.hosts.values())

    pools = placement.slice_pools(status, world)

    # While the nodes cannot be read, a slice has its pool without our knowing which.
    settled = {i.slice for i, host in world.hosts.items() if placement.stays(host.pod, status)}

    def has_left(pod: Pod) -> bool:
        return pod.id.slice not in settled or pod.pin != pools.get(pod.id.slice, pod.pin)

    def must_go(host: Host) -> bool:
        pod = host.pod
        if placement.is_outdated(pod, status) or cause.pod_trouble(host, world.now):
            return True
        if pod.pin is not None and pod.node is None and has_left(pod):
            return True  # Its slice has left that pool, and another may have taken it.
        if host.connected and host.report is not None:
            return host.report.state != wire.IDLE or host.report.attempt >= status.attempt
        has_run = host.pod.first_attempt < status.attempt
        return has_run and reachable and host.silent_for(world.now) > PATIENCE_SECONDS / 2

    return [host.pod for host in world.hosts.values() if must_go(host)]


def _take_in_losses(job: SPMDJob, status: Status, world: World) -> Status:
    """A pod that is only taken away is made again, and that is all. One that cannot start fails
    the attempt."""
    failures = []
    for host_id, host in world.hosts.items():
        if notice := cause.platform_notice(host, world.now):
            status = restarts.refund(status, cause.to_failure(notice, host_id, status, world))
        if placement.is_outdated(host.pod, status) or host.pod.deleted:
            continue
        is_new = host.pod.first_attempt == status.attempt
        trouble = cause.pod_trouble(host, world.now)
        if trouble and is_new and host.pod.ending:
            failure = cause.to_failure(trouble, host_id, status, world)
            failures.append(failure.model_copy(update={"step": None}))
    first = cause.first_cause(failures, job.spec.restart)
    return restarts.conclude(job, status, world, first) if first else status
