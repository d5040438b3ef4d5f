"""While an attempt runs: has it succeeded, failed or stalled?"""

from spmd_supervisor import wire
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import FailureKind, Phase, Status
from spmdjob.gang import cause, stalls
from spmdjob.gang.conditions import (
    HOSTS_UNREACHABLE,
    NO_PROGRESS,
    STRAGGLER,
    in_phase,
    with_condition,
    with_recovery,
    without_conditions,
)
from spmdjob.gang.holds import hold, is_respecified
from spmdjob.gang.stacks import diagnose
from spmdjob.gang.stopping import begin_stop
from spmdjob.gang.waiting import running_message, unreachable_message
from spmdjob.gang.world import Trouble, World

COLLECTING = "CollectingStacks"
_STACKS_SECONDS = 10


def note_progress(status: Status, world: World) -> Status:
    step = stalls.gang_step(world.reports(status.attempt))
    if step is None:
        return status
    status = status.model_copy(update={"step": step})
    highest = status.recovery.highest_step
    if highest is not None and step <= highest:
        return status
    return with_recovery(
        status, highest_step=step, advanced=True, restarts_in_a_row=0, fruitless_attempts=0
    )


def watch(job: SPMDJob, status: Status, world: World) -> Status:
    if is_respecified(job, world):  # The pods are of another shape, so counting them would mislead.
        return begin_stop(status, world, None)
    reports = world.reports(status.attempt)
    if sum(report.succeeded for report in reports.values()) == world.shape.hosts:
        hosts = "the host" if world.shape.hosts == 1 else f"all {world.shape.hosts} hosts"
        return in_phase(status, Phase.SUCCEEDED, "Succeeded", f"{hosts} exited 0")
    failure = cause.first_cause(cause.evidence(status, world), job.spec.restart)
    if failure is not None or hold(job, status, world):
        return begin_stop(status, world, failure)

    status = in_phase(status, Phase.RUNNING, "Running", running_message(status, world))
    for host_id, report in reports.items():
        if report.notice:
            message = f"host {host_id.name(job.name)}: {report.notice}"
            status = in_phase(status, Phase.RUNNING, "Running", message)
            break
    status = _check_stragglers(job, status, world)
    status = _check_reach(job, status, world)
    return _check_stall(job, status, world)


def stacks_request(status: Status) -> int:
    """A stall's time serves as its number, so that any operator asks with the same one."""
    stall = status.condition(NO_PROGRESS)
    return int(stall.last_transition_time) if stall and stall.reason == COLLECTING else 0


def _check_stragglers(job: SPMDJob, status: Status, world: World) -> Status:
    named = status.condition(STRAGGLER)
    found = stalls.straggler(world.reports(status.attempt), named=named is not None)
    if found is None:
        return without_conditions(status, STRAGGLER)
    host_id, share, usual = found
    subject = f"host {host_id.name(job.name)} "
    message = f"{subject}waits for its input {share:.0%} of the time, and the others {usual:.0%}"
    if named and named.message.startswith(subject):
        message = named.message  # Shares waver, and each new message would be a write.
    status = with_condition(status, STRAGGLER, "SlowInput", message, world.now)
    return in_phase(status, Phase.RUNNING, STRAGGLER, message)


def _check_reach(job: SPMDJob, status: Status, world: World) -> Status:
    message = unreachable_message(job.name, world)
    if message is None:
        return without_conditions(status, HOSTS_UNREACHABLE)
    status = with_condition(status, HOSTS_UNREACHABLE, "NoAnswer", message, world.now)
    return in_phase(status, Phase.RUNNING, HOSTS_UNREACHABLE, message)


def _check_stall(job: SPMDJob, status: Status, world: World) -> Status:
    policy, known = job.spec.progress, status.condition(NO_PROGRESS)
    quiet = stalls.stalled_for(world, status.attempt, policy)
    if quiet is None:
        return without_conditions(status, NO_PROGRESS)
    # A timeout may be set on a job that has already stalled. Its stacks are then taken afresh.
    if known is None or (known.reason != COLLECTING and policy.timeout_seconds):
        message = f"no progress for {quiet:.0f} s; collecting stacks"
        status = without_conditions(status, NO_PROGRESS)
        status = with_condition(status, NO_PROGRESS, COLLECTING, message, world.now)
        return in_phase(status, Phase.RUNNING, NO_PROGRESS, message)

    request = stacks_request(status)
    running = [r for r in world.reports(status.attempt).values() if r.state == wire.RUNNING]
    answered = all(report.stacks_request == request for report in running)
    if not request or (not answered and world.now < request + _STACKS_SECONDS):
        return in_phase(status, Phase.RUNNING, NO_PROGRESS, known.message.partition("\n")[0])

    found = diagnose(job.name, world, status.attempt, request)
    summary = f"no progress for {quiet:.0f} s; {found.summary}"
    trouble = Trouble("Stalled", summary, found.detail, FailureKind.STALL)
    failure = cause.to_failure(trouble, found.culprit, status, world)
    if policy.timeout_seconds:
        return begin_stop(status, world, failure)
    message = cause.describe(failure, job.name)
    status = with_condition(
        status, NO_PROGRESS, "Stalled", f"{message}\n\n{found.detail}", world.now
    )
    return in_phase(status, Phase.RUNNING, NO_PROGRESS, message)
