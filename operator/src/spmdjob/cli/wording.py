"""What the command says about a job. Users' text is never read as markup. No I/O."""

from rich.text import Text

from spmd.axes import fit_axes
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import Shape
from spmdjob.api.status import Activity, Phase, Status
from spmdjob.cli import exits
from spmdjob.gang.barrier import START_TIMEOUT
from spmdjob.gang.events import Event
from spmdjob.gang.holds import DEADLINE_EXCEEDED
from spmdjob.gang.stopping import STOPPING


def opening(job: SPMDJob, shape: Shape) -> Text:
    axes = fit_axes(shape.mesh, shape.devices, shape.slices)
    mesh = " x ".join(f"{axis.name}={axis.size}" for axis in axes)
    slices = f" in {shape.slices} slices" if shape.slices > 1 else ""
    refitted = " (resized to fit)" if shape.mesh != job.spec.shape.mesh else ""
    return _line(
        f"{job.name}: {_count(shape.hosts, 'local host')}{slices}, "
        f"{_count(shape.devices_per_host, 'CPU device')} each, mesh {mesh}{refitted}",
        "bold",
    )


def event_lines(event: Event) -> Text:
    if event.reason == STOPPING:
        return _line("Stopping. The hosts have a moment to save; Ctrl-C ends them now.")
    if not event.warning or event.reason == Phase.FAILED:  # The verdict says these.
        return Text()
    return _line(event.message, "bold yellow") + _indented(event.detail)


def verdict(job_name: str, status: Status, seconds: float) -> Text:
    if status.phase is Phase.FAILED:
        return _line(f"{job_name} failed after {seconds:.0f} s: {status.message}", "bold red")
    if status.phase is not Phase.SUCCEEDED:
        return _line(f"{job_name} was interrupted after {seconds:.0f} s", "bold yellow")
    restarts = f", after {_count(status.attempt, 'restart')}" if status.attempt else ""
    text = _line(f"{job_name} succeeded in {seconds:.0f} s{restarts}", "bold green")
    if status.attempt and status.goodput is not None:
        spent = ((kind, getattr(status.time_spent, kind)) for kind in Activity)
        parts = ", ".join(f"{kind} {amount:.0f} s" for kind, amount in spent if amount >= 0.5)
        text += _line(f"Goodput {status.goodput:.0%}: {parts}")
    return text


def exit_code(status: Status) -> int:
    if status.phase is not Phase.FAILED:
        return exits.SUCCEEDED if status.phase is Phase.SUCCEEDED else exits.INTERRUPTED
    if status.reason == START_TIMEOUT:
        return exits.INFRASTRUCTURE if status.recovery.has_run else exits.NEVER_STARTED
    return exits.TIMED_OUT if status.reason == DEADLINE_EXCEEDED else exits.WORKLOAD_FAILED


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _line(words: str, style: str = "") -> Text:
    return Text.assemble((words, style), "\n")


def _indented(block: str) -> Text:
    return Text("".join(f"    {line}\n" for line in block.splitlines()), "")
