"""The one function that decides, on every backend.

    waiting --all idle--> starting --> running --a failure--> stopping --> waiting, attempt + 1
                                          |                      |
                                      Succeeded                Failed

It remembers nothing: the stage is in the job's status. The caller stores the new status, with a
precondition on the old, and only then acts, so it may be killed at any point and start again.
"""

from dataclasses import dataclass

from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Phase, Status
from spmdjob.decide import attempts, goodput
from spmdjob.decide.actions import Actions, actions_for
from spmdjob.decide.edits import with_error, with_phase_conditions, with_recovery
from spmdjob.decide.events import Event, events_between
from spmdjob.decide.pace import worth_storing
from spmdjob.decide.stages import running, starting, stopping, waiting
from spmdjob.decide.world import World


@dataclass(frozen=True)
class Decision:
    # None if the stored status will do for now.
    status: Status | None
    actions: Actions
    events: tuple[Event, ...] = ()


def decide(job: SPMDJob, world: World) -> Decision:
    before = job.status or Status()
    after = before if before.phase.final else _advance(job, before, world)
    if job.status is None:
        after = with_recovery(after, names_per_service=world.names_per_service)
    after = with_error(after, world.error, world.now)
    after = goodput.account(before, with_phase_conditions(after, world.now), world)
    after = after.model_copy(update={"observed_generation": job.metadata.generation})
    actions = actions_for(job, after, world)
    if not worth_storing(before, after, world, urgent=actions.at_rest):
        return Decision(None, actions)
    return Decision(after, actions, tuple(events_between(job.name, before, after)))


def _advance(job: SPMDJob, status: Status, world: World) -> Status:
    status = attempts.note(job, running.note_progress(status, world), world)
    if status.recovery.confirming:
        status = starting.await_confirmation(status, world)
        if status.recovery.confirming:
            return status
    if status.phase is Phase.RUNNING and status.recovery.stop is None:
        status = running.watch(job, status, world)
        if status.recovery.stop is None:
            return status
    if stop := status.recovery.stop:
        status = stopping.continue_stop(job, status, stop, world)
        if status.recovery.stop is not None or status.phase.final:
            return status
    return waiting.gather(job, status, world)
