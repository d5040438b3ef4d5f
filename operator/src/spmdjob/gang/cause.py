"""Which host caused an attempt to fail.

The order of exits misleads: when one host goes, its peers fail too, and may say so first. So
evidence is ranked by its class, and only then by its time.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum

from spmd_supervisor import wire
from spmd_supervisor.faults import is_about_a_peer, one_line
from spmd_supervisor.output import last_lines
from spmdjob.api.shape import HostId
from spmdjob.api.spec import Restart
from spmdjob.api.status import Failure, FailureKind, Status
from spmdjob.gang.pod_status import NO_PYTHON, TERMINATED
from spmdjob.gang.world import Host, Trouble, World

PEER_LOST = "PeerLost"
NODE_LOST = "NodeLost"
MAINTENANCE = "Maintenance"
POD_GONE = Trouble("PodDeleted", "its pod was deleted")
EXITED_EARLY = "ExitedEarly"
_MAY_FOLLOW = (wire.EXCEPTION, wire.EXIT_CODE, wire.SIGNAL, EXITED_EARLY)
UNRESPONSIVE = Trouble("Unresponsive", "its supervisor stopped answering")


class Rank(IntEnum):
    PLATFORM = 0
    FATAL = 1
    # What the loss of a peer cannot bring about, such as running out of memory.
    CERTAIN = 2
    # A host that never confirmed the stop. Kubernetes takes longer than that to notice a dead node.
    SILENT = 3
    OWN = 4
    STALL = 5
    INTERRUPTED = 6
    FOLLOWER = 7


def rank(failure: Failure, policy: Restart) -> Rank:
    if failure.reason in (UNRESPONSIVE.reason, wire.INTERRUPTED):
        return Rank.INTERRUPTED if failure.reason == wire.INTERRUPTED else Rank.SILENT
    if failure.kind is FailureKind.INFRASTRUCTURE:
        return Rank.PLATFORM
    if failure.kind is FailureKind.STALL:
        return Rank.STALL
    if failure.reason == PEER_LOST:
        return Rank.FOLLOWER
    hopeless = failure.reason in (wire.CANNOT_RUN, NO_PYTHON)
    if hopeless or failure.exit_code in policy.fatal_exit_codes:
        return Rank.FATAL
    return Rank.OWN if failure.reason in _MAY_FOLLOW else Rank.CERTAIN


def blamed(failure: Failure) -> HostId | None:
    if failure.slice is None or failure.host is None:
        return None
    return HostId(failure.slice, failure.host)


def describe(failure: Failure, job_name: str) -> str:
    """In one line: who, where, when and what."""
    host = blamed(failure)
    subject = f"host {host.name(job_name)}" if host else "the job"
    place = f" on node {failure.node}" if failure.node else ""
    taken = "was lost" if host else "was stopped"
    verb = {FailureKind.STALL: "stalled", FailureKind.INFRASTRUCTURE: taken}
    step = f" at step {failure.step}" if failure.step is not None else ""
    others = "other host" if failure.followers == 1 else "other hosts"
    followed = f" ({failure.followers} {others} followed)" if failure.followers else ""
    return f"{subject}{place} {verb.get(failure.kind, 'failed')}{step}: {failure.summary}{followed}"


def first_cause(failures: Iterable[Failure], policy: Restart) -> Failure | None:
    failures = list(failures)
    if not failures:
        return None
    cause = min(failures, key=lambda failure: (rank(failure, policy), failure.time))
    others = {blamed(f) for f in failures if f.kind is FailureKind.WORKLOAD} - {blamed(cause)}
    return cause.model_copy(update={"followers": max(cause.followers, len(others))})


def evidence(status: Status, world: World) -> Iterator[Failure]:
    """All that has gone wrong in an attempt that was ordered to run."""
    for host_id in world.missing():
        yield to_failure(POD_GONE, host_id, status, world)
        break  # One is enough, and a job may have thousands.
    for host_id, host in world.hosts.items():
        report = host.report_of(status.attempt)
        if trouble := pod_trouble(host, world.now):
            yield to_failure(trouble, host_id, status, world)
        if report and (fault := report.failure):
            if fault.reason == wire.INTERRUPTED:  # Every host says so, whichever had the signal.
                trouble = Trouble(fault.reason, fault.summary, time=fault.time)
                yield to_failure(trouble, None, status, world)
            else:
                yield to_failure(_reported(fault), host_id, status, world)


def early_exits(status: Status, world: World) -> Iterator[Failure]:
    """Where the only complaint is that a peer has gone, a host that has finished is that peer."""
    trouble = Trouble(
        EXITED_EARLY, "exited 0 while other hosts still needed it", kind=FailureKind.WORKLOAD
    )
    for host_id, report in world.reports(status.attempt).items():
        if report.succeeded:
            yield to_failure(trouble, host_id, status, world)


def platform_notice(host: Host, now: float) -> Trouble | None:
    """Evidence that cannot be the result of anything that the operator did."""
    if host.node_lost(now):
        return Trouble(NODE_LOST, "its node is gone or not ready")
    if host.due_for_maintenance:
        return Trouble(MAINTENANCE, "its node is about to be taken down for maintenance")
    return host.pod.disruption


def pod_trouble(host: Host, now: float) -> Trouble | None:
    pod = host.pod
    if notice := platform_notice(host, now):
        return notice
    if pod.deleted:
        return POD_GONE
    signalled = host.report is not None and host.report.terminating
    # After SIGTERM, how the container ended says nothing. Why the kubelet sent it still does.
    if signalled and (pod.ending is None or pod.ending.reason == "ContainerExited"):
        return Trouble(TERMINATED, "its supervisor was sent SIGTERM")
    return pod.ending


def _reported(fault: wire.Fault) -> Trouble:
    reason = PEER_LOST if is_about_a_peer(fault) else fault.reason
    return Trouble(
        reason, fault.summary, fault.detail, FailureKind.WORKLOAD, fault.time, fault.exit_code
    )


def to_failure(trouble: Trouble, host_id: HostId | None, status: Status, world: World) -> Failure:
    host = world.hosts.get(host_id) if host_id else None
    report = host.report_of(status.attempt) if host else None
    return Failure(
        attempt=status.attempt,
        kind=trouble.kind,
        slice=host_id.slice if host_id else None,
        host=host_id.host if host_id else None,
        node=host.pod.node if host else None,
        step=status.step if report is None or report.step is None else report.step,
        time=min(trouble.time or world.now, world.now),
        reason=trouble.reason,
        summary=one_line(trouble.summary),
        message=last_lines(trouble.detail, wire.MAX_STACKS // 2),
        exit_code=trouble.exit_code,
    )
