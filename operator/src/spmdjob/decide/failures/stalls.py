"""Whether the job has stopped advancing, and whether one host's input is slowing it down."""

import statistics
from collections.abc import Mapping

from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.wire import Report
from spmdjob.api.shape import HostId
from spmdjob.api.spec import Progress
from spmdjob.decide.world import World

# With no timeout set, when a stall is worth reporting.
_QUIET_STEPS = 10
_QUIET_SECONDS_WITH_STEPS = 60
_QUIET_SECONDS_WITHOUT = 600

# How much more of its time a straggler waits for input than the usual host does.
_STRAGGLER_GAP = 0.2
_STRAGGLER_CLEARED_GAP = 0.1


def telling_reports(reports: Mapping[HostId, Report]) -> list[Report]:
    """Those from the best source of progress that any host has. Often only one host prints."""
    best = max((r.source for r in reports.values()), key=wire.SOURCES.index, default=None)
    return [report for report in reports.values() if report.source == best]


def job_step(reports: Mapping[HostId, Report]) -> int | None:
    return max((r.step for r in telling_reports(reports) if r.step is not None), default=None)


def stalled_for(world: World, attempt: int, policy: Progress) -> float | None:
    """How long the job has made no progress, if that is too long. Any one host's progress counts.

    Every duration was measured by a supervisor, so none grows while the supervisor cannot be heard.
    """
    heard = {i: r for i, r in world.reports(attempt).items() if world.hosts[i].connected}
    telling = telling_reports(heard)
    if not telling or _the_talker_may_be_unheard(world, attempt, telling):
        return None
    quiet = min(report.quiet_seconds for report in telling)
    running = max(report.running_seconds for report in heard.values())
    warming_up = running <= policy.first_step_timeout_seconds

    if telling[0].source == wire.OUTPUT:
        if warming_up:  # Output cannot tell when compiling has ended.
            return None
        limit: float = policy.timeout_seconds or _QUIET_SECONDS_WITHOUT
    elif not any(report.advanced for report in telling):
        return None if warming_up else quiet
    else:
        longest = max(report.longest_step_seconds for report in telling)
        limit = policy.timeout_seconds or max(_QUIET_SECONDS_WITH_STEPS, _QUIET_STEPS * longest)
    return quiet if quiet > limit else None


def _the_talker_may_be_unheard(world: World, attempt: int, telling: list[Report]) -> bool:
    """The runtime reports on every host. What is printed often comes from one."""
    if telling[0].source == wire.RUNTIME:
        return False
    furthest = max(report.step or 0 for report in telling)
    unheard = [host.report_of(attempt) for host in world.hosts.values() if not host.connected]
    if telling[0].source == wire.OUTPUT or not any(report.advanced for report in telling):
        return bool(unheard)
    return any(report is None or (report.step or 0) > furthest for report in unheard)


def straggler(
    reports: Mapping[HostId, Report], *, named: bool
) -> tuple[HostId, float, float] | None:
    """The host, its share of time waiting for input, and the other hosts' usual share."""
    waits = {i: r.input_wait for i, r in reports.items() if r.source == wire.RUNTIME}
    if len(waits) < 2:
        return None
    worst = max(waits, key=waits.__getitem__)
    share = waits.pop(worst)
    usual = statistics.median(waits.values())
    gap = _STRAGGLER_CLEARED_GAP if named else _STRAGGLER_GAP
    return (worst, share, usual) if share - usual > gap else None
