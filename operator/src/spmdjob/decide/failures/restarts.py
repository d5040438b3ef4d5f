"""What the attempt after a failure needs, or that there is none."""

from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Failure, FailureKind, Phase, Status
from spmdjob.decide import attempts
from spmdjob.decide.capacity import placement
from spmdjob.decide.edits import in_phase, with_recovery
from spmdjob.decide.failures import budget, cause, reasons, snapshots
from spmdjob.decide.failures.cause import Rank
from spmdjob.decide.world import World

FAILURES_KEPT = 5
_MAX_BACKOFF_SECONDS = 60
# An attempt this long was not a crash loop, even in a job that reports no steps.
_LONG_ATTEMPT_SECONDS = 600
# After this many attempts in a row with no progress, new processes are not enough.
_ESCALATE_AFTER = 2


def conclude(job: SPMDJob, status: Status, world: World, failure: Failure) -> Status:
    """Record the attempt's one failure. This and the next attempt's number are a single write."""
    if cause.rank(failure, job.spec.restart) is Rank.PLATFORM:
        status = budget.refund(status, failure)
    previous = status.failures[-1] if status.failures else None
    status = status.model_copy(update={"failures": [*status.failures, failure][-FAILURES_KEPT:]})
    status = with_recovery(status, stop=None)
    described = cause.describe(failure, job.name)

    if cause.rank(failure, job.spec.restart) is Rank.FATAL:
        listed = failure.exit_code in job.spec.restart.fatal_exit_codes
        return in_phase(
            status, Phase.FAILED, "FatalExitCode" if listed else failure.reason, described
        )
    if budget.is_out_of_restarts(job, status, failure):
        count = status.recovery.restarts_in_a_row
        tried = f"; gave up after {count} restart{'s' * (count != 1)}" if count else ""
        return in_phase(status, Phase.FAILED, "MaxRestartsReached", described + tried)

    if failure.kind is not FailureKind.INFRASTRUCTURE:
        status = budget.charge(status, +1)
    planned = _plan(job, status, world, failure, previous)
    return in_phase(planned, Phase.RESTARTING, failure.reason, described)


def next_attempt(status: Status) -> Status:
    reached = attempts.step_reached(status)
    status = with_recovery(snapshots.carried_over(status), step_reached=reached)
    status = status.model_copy(update={"attempt": status.attempt + 1})
    return with_recovery(status, stop=None, advanced=False, waiting_since=None, move=None)


def backing_off(status: Status, world: World) -> bool:
    return world.now < (status.recovery.not_before or 0)


def _plan(
    job: SPMDJob, status: Status, world: World, failure: Failure, previous: Failure | None
) -> Status:
    recovery = status.recovery
    ran = max((r.running_seconds for r in world.reports(status.attempt).values()), default=0)
    ran_long = ran > _LONG_ATTEMPT_SECONDS
    status = snapshots.judge(job, status, failure, ran_long=ran_long)
    fruitful = recovery.advanced or ran_long
    fruitless = 0 if fruitful else recovery.fruitless_attempts + 1
    backoff = min(2 ** min(fruitless - 2, 10), _MAX_BACKOFF_SECONDS) if fruitless > 1 else 0

    # What an attempt that never ran was to replace is still to be replaced.
    everything = recovery.replace_all or job.spec.restart.mode == "Recreate"
    slices = set(recovery.replace_slices)
    losing = []
    if world.has_pools:
        losing = placement.losing_a_node(status, world)
        if failure.reason in (reasons.NODE_LOST, reasons.MAINTENANCE) and failure.slice is not None:
            losing.append(failure.slice)
    slices.update(losing)

    avoided = recovery.avoided_nodes
    if fruitless >= _ESCALATE_AFTER:
        if failure.kind is not FailureKind.INFRASTRUCTURE:
            everything |= failure.slice is None
            slices |= {failure.slice} if failure.slice is not None else set()
        if failure.node and previous and previous.node == failure.node and not world.fixed_nodes:
            avoided = placement.remember(avoided, [failure.node])

    return with_recovery(
        placement.avoid_pools(next_attempt(status), world, losing),
        wave=recovery.wave + 1,
        fruitless_attempts=fruitless,
        not_before=world.now + backoff if backoff else None,
        replace_all=everything,
        replace_slices=[] if everything else sorted(slices),
        avoided_nodes=avoided,
    )
