"""The one function that decides, on a cluster and on a laptop alike.

    barrier --all idle--> running --a failure--> stopping --all stopped--> barrier, attempt + 1
                             |                      |
                         Succeeded                Failed

It remembers nothing: the stage is in the job's status. The caller stores the new status, with a
precondition on the old, and only then acts, so it may be killed at any point and start again.
"""

from dataclasses import dataclass

from spmdjob.api.base import Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import FailureKind, Phase, Status
from spmdjob.gang import barrier, goodput, launching, running, stopping
from spmdjob.gang.actions import Actions, actions_for
from spmdjob.gang.conditions import with_phase_conditions
from spmdjob.gang.events import Event, events_between
from spmdjob.gang.world import World

_LONGEST_REST_SECONDS = 10
# Over all jobs. Otherwise those that are waiting or healthy would slow those that are starting.
_LOOKS_PER_SECOND = 50


@dataclass(frozen=True)
class Decision:
    # None if the stored status will do for now.
    status: Status | None
    actions: Actions
    events: tuple[Event, ...] = ()


def decide(job: SPMDJob, world: World) -> Decision:
    before = job.status or Status()
    after = before if before.phase.final else _advance(job, before, world)
    after = goodput.account(before, with_phase_conditions(after, world.now), world)
    after = after.model_copy(update={"observed_generation": job.metadata.generation})
    actions = actions_for(job, after, world)
    if not _worth_storing(before, after, world, urgent=actions.at_rest):
        return Decision(None, actions)
    return Decision(after, actions, tuple(events_between(job.name, before, after)))


def report_seconds(hosts: int) -> float:
    """How often each supervisor reports when nothing happens."""
    return min(max(1, hosts / 400), _LONGEST_REST_SECONDS)


def look_seconds(status: Status, hosts: int, jobs: int) -> float:
    """How often a job is looked at when nothing happens, as one of so many `jobs`.

    News wakes a job at once, so this only bounds how late a time limit or a stall is noticed. A job
    that is recovering keeps its own pace, since its back-off is such a limit.
    """
    recovering = status.phase is Phase.RESTARTING or status.recovery.stop is not None
    share = 0 if recovering else min(jobs / _LOOKS_PER_SECOND, _LONGEST_REST_SECONDS)
    return max(report_seconds(hosts), share)


def _advance(job: SPMDJob, status: Status, world: World) -> Status:
    status = running.note_progress(status, world)
    if launching.is_launching(status):
        status = launching.await_kubelets(status, world)
        if launching.is_launching(status):
            return status
    if status.phase is Phase.RUNNING and status.recovery.stop is None:
        status = running.watch(job, status, world)
        if status.recovery.stop is None:
            return status
    if stop := status.recovery.stop:
        status = stopping.continue_stop(job, status, stop, world)
        if status.recovery.stop is not None or status.phase.final:
            return status
    return barrier.gather(job, status, world)


def _worth_storing(before: Status, after: Status, world: World, *, urgent: bool) -> bool:
    """Whatever actions depend on is stored at once. Wording and figures can wait."""
    if before.time_spent is None or _substance(before) != _substance(after):
        return True
    age = world.now - before.time_spent.until
    if before.message != after.message:
        return urgent or age >= report_seconds(world.shape.hosts)
    return before.step != after.step and age >= min(max(5, world.shape.hosts / 2), 30)


def _substance(status: Status) -> Json:
    # Thousands of hosts may fail in turn, each a better cause than the last. What they report they
    # go on reporting, so it can be found again. The platform's evidence goes with the pod.
    stop = status.recovery.stop
    reported = stop and stop.cause and stop.cause.kind is FailureKind.WORKLOAD
    substance = status.model_dump(
        mode="json",
        exclude={
            "message": True,
            "step": True,
            "step_seconds": True,
            "goodput": True,
            "time_spent": True,
            "conditions": {"__all__": {"message"}},
            "recovery": {
                "highest_step": True,
                "stop": {"cause": True if reported else {"followers"}},
            },
        },
    )
    return substance | {"activity": status.time_spent and status.time_spent.activity}
