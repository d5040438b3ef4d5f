"""What is worth telling people about a change of status."""

from collections.abc import Iterator
from dataclasses import dataclass

from spmdjob.api.status import Failure, Phase, Status
from spmdjob.decide import attempts
from spmdjob.decide.capacity.holds import QUEUED
from spmdjob.decide.edits import WARNINGS
from spmdjob.decide.failures import cause
from spmdjob.decide.stages import explaining
from spmdjob.decide.stages.running import COLLECTING
from spmdjob.decide.stages.starting import has_started
from spmdjob.decide.stages.stopping import STOPPING

RESTARTED = "Restarted"


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False
    # The traceback, output or stacks behind the message.
    detail: str = ""

    @property
    def is_stored(self) -> bool:
        """How a restart began is only told and logged. Status has it, and writes are scarce."""
        return self.reason != RESTARTED


def events_between(job_name: str, before: Status, after: Status) -> Iterator[Event]:
    by_attempt = sorted(_starts_and_failures(job_name, before, after), key=lambda pair: pair[0])
    yield from (event for _, event in by_attempt)
    for node in after.recovery.avoided_nodes:
        if node not in before.recovery.avoided_nodes:
            message = f"node {node} failed first in two attempts in a row; others are preferred"
            yield Event("NodeAvoided", message, warning=True)
    for kind in WARNINGS:
        old, new = before.condition(kind), after.condition(kind)
        if new and new.reason != COLLECTING and (old is None or old.reason != new.reason):
            message, _, detail = new.message.partition("\n\n")
            yield Event(kind, message, True, detail)

    if after.recovery.move and after.recovery.wave != before.recovery.wave:
        yield Event("Moved", after.recovery.move, warning=True)
    if (stop := after.recovery.stop) and stop.cause is None and before.recovery.stop is None:
        yield Event(STOPPING, after.message)

    if has_started(after):
        if not has_started(before) and before.phase is not Phase.RESTARTING:
            yield Event("Started", after.message)
    elif after.phase.final or after.phase is Phase.SUSPENDED:
        if after.phase is not before.phase:
            yield Event(after.phase, after.message, warning=after.phase is Phase.FAILED)
    elif after.reason != before.reason and after.reason not in (*explaining.ROUTINE, STOPPING):
        yield Event(after.reason, after.message, warning=after.reason != QUEUED)


def _starts_and_failures(
    job_name: str, before: Status, after: Status
) -> Iterator[tuple[int, Event]]:
    for _, row in attempts.newly_known(before, after):
        if attempts.is_restart(row):
            yield row.attempt, Event(RESTARTED, f"attempt {row.attempt} {attempts.describe(row)}")
    for failure in after.failures:
        if _identity(failure) not in map(_identity, before.failures):
            message = cause.describe(failure, job_name)
            yield failure.attempt, Event(failure.reason, message, True, failure.message)


def _identity(failure: Failure) -> tuple[int, str]:
    return failure.attempt, failure.reason
