"""What a failure costs, and what the next attempt needs, or that there is none."""

from spmd_supervisor import wire
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Failure, FailureKind, Phase, Status
from spmdjob.gang import cause, placement
from spmdjob.gang.cause import Rank
from spmdjob.gang.conditions import in_phase, with_recovery
from spmdjob.gang.pod_status import TERMINATED
from spmdjob.gang.world import World

FAILURES_KEPT = 5
_MAX_BACKOFF_SECONDS = 60
# An attempt this long was not a crash loop, even in a job that reports no steps.
_LONG_ATTEMPT_SECONDS = 600
# After this many fruitless attempts in a row, new processes are not enough, and pods are replaced.
_ESCALATE_AFTER = 2
# How late word of a preemption may be: about any host, and about one that is already suspect.
_REFUND_SECONDS, _REFUND_SECONDS_FOR_A_SUSPECT = 15, 90
# The failures that losing a host can bring about. An exception of the script's own is not one.
_REFUNDABLE = (cause.PEER_LOST, wire.SIGNAL, wire.EXIT_CODE, "ContainerExited")
_FREE_SIGTERMS = 4


def attribute(status: Status, failure: Failure) -> Failure:
    """A SIGTERM that nothing explains, in attempt after fruitless attempt, is the script's own."""
    unexplained = failure.reason in (TERMINATED, wire.INTERRUPTED)
    earlier = [f.reason for f in status.failures[-_FREE_SIGTERMS:]]
    fruitless = status.recovery.fruitless_attempts >= _FREE_SIGTERMS
    if unexplained and fruitless and set(earlier) == {failure.reason}:
        return failure.model_copy(update={"kind": FailureKind.WORKLOAD})
    return failure


def is_out_of_restarts(job: SPMDJob, status: Status, failure: Failure) -> bool:
    charged = failure.kind is not FailureKind.INFRASTRUCTURE
    return charged and status.recovery.restarts_in_a_row >= job.spec.restart.max_restarts


def conclude(job: SPMDJob, status: Status, world: World, failure: Failure) -> Status:
    """Record the attempt's one failure. This and the next attempt's number are a single write."""
    if cause.rank(failure, job.spec.restart) is Rank.PLATFORM:
        status = refund(status, failure)
    previous = status.failures[-1] if status.failures else None
    status = status.model_copy(update={"failures": [*status.failures, failure][-FAILURES_KEPT:]})
    status = with_recovery(status, stop=None)
    described = cause.describe(failure, job.name)

    if cause.rank(failure, job.spec.restart) is Rank.FATAL:
        listed = failure.exit_code in job.spec.restart.fatal_exit_codes
        return in_phase(
            status, Phase.FAILED, "FatalExitCode" if listed else failure.reason, described
        )
    if is_out_of_restarts(job, status, failure):
        count = status.recovery.restarts_in_a_row
        tried = f"; gave up after {count} restart{'s' * (count != 1)}" if count else ""
        return in_phase(status, Phase.FAILED, "MaxRestartsReached", described + tried)

    if failure.kind is not FailureKind.INFRASTRUCTURE:
        status = _charge(status, +1)
    planned = _plan(job, status, world, failure, previous)
    return in_phase(planned, Phase.RESTARTING, failure.reason, described)


def next_attempt(status: Status) -> Status:
    status = status.model_copy(update={"attempt": status.attempt + 1})
    return with_recovery(status, stop=None, advanced=False, waiting_since=None, move=None)


def refund(status: Status, notice: Failure) -> Status:
    """Word of a preemption may come after the failure that it caused has been charged."""
    if not status.failures or status.recovery.advanced:
        return status
    *earlier, last = status.failures
    same_host = cause.blamed(last) == cause.blamed(notice)
    suspect = same_host or last.reason == cause.PEER_LOST
    if notice.time - last.time > (_REFUND_SECONDS_FOR_A_SUSPECT if suspect else _REFUND_SECONDS):
        return status
    corrected = notice.model_copy(update={"attempt": last.attempt, "step": last.step})
    explained = status.model_copy(update={"failures": [*earlier, corrected]})
    if last.kind is FailureKind.WORKLOAD and last.reason in _REFUNDABLE:
        return _charge(explained, -1)
    return explained if same_host and last.reason == cause.UNRESPONSIVE.reason else status


def _charge(status: Status, amount: int) -> Status:
    status = status.model_copy(update={"restarts": status.restarts + amount})
    return with_recovery(status, restarts_in_a_row=status.recovery.restarts_in_a_row + amount)


def _plan(
    job: SPMDJob, status: Status, world: World, failure: Failure, previous: Failure | None
) -> Status:
    recovery = status.recovery
    ran = max((r.running_seconds for r in world.reports(status.attempt).values()), default=0)
    fruitful = recovery.advanced or ran > _LONG_ATTEMPT_SECONDS
    fruitless = 0 if fruitful else recovery.fruitless_attempts + 1
    backoff = min(2 ** min(fruitless - 2, 10), _MAX_BACKOFF_SECONDS) if fruitless > 1 else 0

    # What an attempt that never ran was to replace is still to be replaced.
    everything = recovery.replace_all or job.spec.restart.mode == "Recreate"
    slices = set(recovery.replace_slices)
    losing = []
    if world.shape.multi_host_tpu:
        losing = placement.losing_a_node(status, world)
        if failure.reason in (cause.NODE_LOST, cause.MAINTENANCE) and failure.slice is not None:
            losing.append(failure.slice)
    slices.update(losing)

    avoided = recovery.avoided_nodes
    if fruitless >= _ESCALATE_AFTER:
        if failure.kind is not FailureKind.INFRASTRUCTURE:
            everything |= failure.slice is None
            slices |= {failure.slice} if failure.slice is not None else set()
        if failure.node and previous and previous.node == failure.node:
            avoided = placement.remember(avoided, [failure.node])

    return with_recovery(
        placement.avoid_pools(next_attempt(status), world, losing),
        round=recovery.round + 1,
        fruitless_attempts=fruitless,
        not_before=world.now + backoff if backoff else None,
        replace_all=everything,
        replace_slices=[] if everything else sorted(slices),
        avoided_nodes=avoided,
    )
