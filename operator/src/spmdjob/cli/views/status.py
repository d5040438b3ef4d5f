"""`spmdjob status`: one job, explained."""

from collections.abc import Mapping

from rich.text import Text

from spmd.wording import count
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.api.status import Activity, Phase, Status
from spmdjob.cli.views import membership
from spmdjob.cli.views.host_map import host_map
from spmdjob.cli.views.words import PHASE_STYLES, duration, hardware_words, indented, line
from spmdjob.decide import attempts
from spmdjob.decide.edits import NO_PROGRESS, OPERATOR_ERROR, WARNINGS
from spmdjob.decide.failures.cause import describe
from spmdjob.decide.world import Instance

NO_OPERATOR = (
    "no operator has taken up the job yet; check that one is running, and watches this namespace"
)
_PIPED_WIDTH, _WIDEST_BAR = 80, 64
# They differ in shape too, so that the bar reads without colour.
_BAR = {
    Activity.TRAINING: ("█", "green"),
    Activity.STARTING: ("░", "cyan"),
    Activity.RESTARTING: ("▒", "magenta"),
    Activity.REDOING: ("▓", "yellow"),
    Activity.STALLED: ("!", "red"),
}


def status_page(
    job: SPMDJob,
    pods: Mapping[HostId, Instance] | None,
    now: float,
    width: int | None,
    *,
    brief: bool = False,
) -> Text:
    """`pods` is None if they cannot be read. A `brief` page has only the last traceback."""
    status, width = job.status or Status(), width or _PIPED_WIDTH
    sections = [
        _heading(job, status, now),
        _time_bar(status, now, width),
        host_map(job, pods, width) if pods else Text(),
        _warnings(status),
        membership.islands(status),
        membership.resizes(status, now),
        _attempts(status),
        _failures(job.name, status, now, brief=brief),
    ]
    return Text("\n").join(section for section in sections if section)


def _heading(job: SPMDJob, status: Status, now: float) -> Text:
    text = Text.assemble(
        (job.name, "bold"), "  ", (status.phase, f"bold {PHASE_STYLES[status.phase]}")
    )
    text += "  "
    text += line(status.message if job.status else NO_OPERATOR)
    age = duration(now - (job.metadata.creation_timestamp or now))
    text += line(f"  {hardware_words(job.spec.accelerator, job.spec.shape)}, made {age} ago")
    if size := membership.size_words(job):
        text += line(f"  on {size}")
    if not status.recovery.has_run:
        return text
    facts = [] if status.step is None else [f"step {status.step:,}"]
    stepping = status.phase is Phase.RUNNING and not status.condition(NO_PROGRESS)
    if stepping and (pace := status.step_seconds):
        facts.append(f"{pace:.3g} s a step" if pace >= 1 else f"{1 / pace:.3g} steps a second")
    if not status.islands:
        facts.append(f"attempt {status.attempt}")
    if status.restarts:
        in_a_row = max(one.recovery.restarts_in_a_row for one in (status, *(status.islands or ())))
        used = f"{in_a_row} of {job.spec.restart.max_restarts} in a row"
        facts.append(f"{count(status.restarts, 'restart')} charged ({used})")
    return text + line(f"  {', '.join(facts)}") if facts else text


def _time_bar(status: Status, now: float, width: int) -> Text:
    if (spent := status.time_spent) is None:
        return Text()
    seconds: dict[Activity, float] = {kind: getattr(spent, kind) for kind in Activity}
    if not status.phase.final:
        seconds[spent.activity] += max(now - spent.until, 0)
    shown = {kind: seconds[kind] for kind in _BAR if seconds[kind] > 0.5}
    if not shown:
        return Text()
    total = sum(seconds[kind] for kind in _BAR)
    share = "unknown, since the job reports no steps"
    if status.goodput is not None:
        share = f"{seconds[Activity.TRAINING] / total:.0%}"
    bar, legend = Text("  "), Text("  ")
    for kind, cells in _cells(shown, min(width - 4, _WIDEST_BAR)).items():
        mark, colour = _BAR[kind]
        bar.append(mark * cells, colour)
        entry = Text.assemble((mark, colour), f" {kind} {duration(shown[kind])}")
        full = len(legend.plain.rpartition("\n")[2]) + len(entry) + 3 > width
        legend += Text("\n  " if full else "   " if len(legend) > 2 else "") + entry
    queued = seconds[Activity.QUEUED]
    aside = f", leaving out {duration(queued)} queued or suspended" if queued >= 1 else ""
    return Text.assemble(("Goodput", "bold"), f" {share}{aside}\n", bar, "\n", legend, "\n")


def _cells(amounts: Mapping[Activity, float], room: int) -> dict[Activity, int]:
    """Each gets at least one, and the largest makes up the difference."""
    total = sum(amounts.values())
    cells = {kind: max(round(room * amount / total), 1) for kind, amount in amounts.items()}
    cells[max(cells, key=cells.__getitem__)] += room - sum(cells.values())
    return cells


def _warnings(status: Status) -> Text:
    text = Text()
    for condition in filter(None, map(status.condition, (*WARNINGS, OPERATOR_ERROR))):
        message, _, detail = condition.message.partition("\n\n")
        text += line(f"{condition.type}: {message}", "bold yellow") + indented(detail)
    return text


def _attempts(status: Status) -> Text:
    """A job that has started once, from the beginning, has nothing to tell."""
    if not any(row.attempt or row.first_step for row in status.attempts):
        return Text()
    rows = (line(f"  attempt {row.attempt} {attempts.describe(row)}") for row in status.attempts)
    return line("Attempts", "bold") + Text().join(rows)


def _failures(job_name: str, status: Status, now: float, *, brief: bool) -> Text:
    failures = status.failures_so_far()
    text = line("Failures", "bold") if failures else Text()
    for failure in failures:
        island = f"island {failure.slice}, " if status.islands and failure.slice is not None else ""
        when = f"  {island}attempt {failure.attempt}, {duration(now - failure.time)} ago: "
        is_last = failure is failures[-1]
        colour = "red" if is_last and status.phase is Phase.FAILED else "yellow"
        text += Text(when) + line(describe(failure, job_name), colour)
        text += indented(failure.message if is_last or not brief else "", 6)
    return text
