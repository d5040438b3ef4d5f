"""What `run` and `wait` say while a job goes on, and how it ended."""

from dataclasses import dataclass

from rich.text import Text

from spmd.wording import count
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import Shape
from spmdjob.api.status import Activity, Phase, Status
from spmdjob.cli import exits
from spmdjob.cli.views.words import (
    duration,
    hardware_words,
    indented,
    line,
    mesh_words,
    size_range,
    slice_noun,
)
from spmdjob.decide.capacity.holds import DEADLINE_EXCEEDED
from spmdjob.decide.capacity.sizing import GREW
from spmdjob.decide.events import RESTARTED, Event, events_between
from spmdjob.decide.stages.stopping import STOPPING
from spmdjob.decide.stages.waiting import INVALID_SPEC, START_TIMEOUT
from spmdjob.decide.world import listed

_MACHINES_NAMED = 4
_BY_REASON = {DEADLINE_EXCEEDED: exits.TIMED_OUT, INVALID_SPEC: exits.INVALID}
_STYLES = {exits.SUCCEEDED: "bold green", exits.INTERRUPTED: "bold yellow"}


@dataclass(frozen=True)
class Verdict:
    code: int
    # Such as "succeeded in 21 s".
    words: str
    # Why, or what to do next.
    detail: str = ""


def local_opening(job: SPMDJob, shape: Shape) -> Text:
    slices = f" in {shape.slices} {slice_noun(shape)}s" if shape.slices > 1 else ""
    slices += f" (it runs on {size_range(shape)})" * shape.elastic
    refitted = " (resized to fit)" if shape.mesh != job.spec.shape.mesh else ""
    return line(
        f"{job.name}: {count(shape.hosts, 'local host')}{slices}, "
        f"{count(shape.devices_per_host, 'CPU device')} each, mesh {mesh_words(shape)}{refitted}",
        "bold",
    )


def opening(job: SPMDJob) -> Text:
    hardware = hardware_words(job.spec.accelerator, job.spec.shape)
    place = f"in the namespace {job.metadata.namespace}"
    if machines := job.machines:
        place = f"on {listed(machines[:_MACHINES_NAMED], len(machines))}"
    return line(f"{job.name}: {hardware}, {place}", "bold")


def local_event_lines(job: SPMDJob, event: Event) -> Text:
    """`job` has the status that the event tells of."""
    status = job.status or Status()
    stops = (one.recovery.stop for one in (status, *(status.islands or ())))
    if event.reason == STOPPING and not any(stop and stop.purpose for stop in stops):
        return line(
            "Stopping. The hosts have a moment to save. To end them now, press Ctrl-C (again)."
        )
    is_told = event.warning or event.reason in (RESTARTED, GREW, STOPPING)
    return _event_lines(event) if is_told else Text()


def change_lines(job: SPMDJob, before: Status, after: Status) -> Text:
    # A job whose code is still being sent is suspended for that moment.
    sending = after.phase is Phase.SUSPENDED and not job.spec.suspend
    events = events_between(job.name, before, after)
    text = Text().join(_event_lines(event) for event in events if not sending)
    if after.phase is Phase.STARTING and before.phase is not Phase.STARTING and not job.machines:
        which = "enough" if job.spec.shape.elastic else "all"
        return line(f"{which} hosts have a node; starting their pods") + text
    return text


def _event_lines(event: Event) -> Text:
    if event.reason in (Phase.SUCCEEDED, Phase.FAILED):  # The verdict says these.
        return Text()
    return line(event.message, "bold yellow" if event.warning else "") + indented(event.detail)


def ending(status: Status, seconds: float) -> Verdict:
    """Of a job that has succeeded or failed."""
    if status.phase is Phase.FAILED:
        return Verdict(exit_code(status), f"failed after {duration(seconds)}", status.message)
    restarts = f", after {count(status.attempt, 'restart')}" if status.attempt else ""
    if status.islands and status.attempt:
        restarts = f", after {count(sum(one.attempt for one in status.islands), 'island restart')}"
    size = ""
    if status.resizes:
        size = f", on {count(status.resizes[-1].after, 'island' if status.islands else 'slice')}"
    return Verdict(exits.SUCCEEDED, f"succeeded in {duration(seconds)}{restarts}{size}")


def cut_short(seconds: float, detail: str = "", *, timed_out: bool) -> Verdict:
    if timed_out:
        return Verdict(exits.TIMED_OUT, f"had not ended after {duration(seconds)}", detail)
    return Verdict(exits.INTERRUPTED, f"was interrupted after {duration(seconds)}", detail)


def verdict_lines(job: SPMDJob, verdict: Verdict) -> Text:
    words = ": ".join(filter(None, [f"{job.name} {verdict.words}", verdict.detail]))
    text = line(words, _STYLES.get(verdict.code, "bold red"))
    status = job.status or Status()
    if status.phase is Phase.SUCCEEDED and status.attempt and status.goodput is not None:
        text += line(f"Goodput {status.goodput:.0%}: {time_words(status)}")
    return text


def time_words(status: Status) -> str:
    spent = ((kind, getattr(status.time_spent, kind, 0)) for kind in Activity)
    return ", ".join(f"{kind} {duration(amount)}" for kind, amount in spent if amount > 0.5)


def exit_code(status: Status) -> int:
    if status.phase is not Phase.FAILED:
        return exits.SUCCEEDED if status.phase is Phase.SUCCEEDED else exits.INTERRUPTED
    if status.reason == START_TIMEOUT:
        return exits.INFRASTRUCTURE if status.recovery.has_run else exits.NEVER_STARTED
    return _BY_REASON.get(status.reason, exits.WORKLOAD_FAILED)
