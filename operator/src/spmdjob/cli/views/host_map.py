"""A mark for each of a job's hosts. Rows that are all alike fold, so the odd host stands out."""

import itertools
from collections import Counter
from collections.abc import Mapping

from rich.text import Text

from spmdjob.access.hosts import at_work
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId, Shape
from spmdjob.api.status import Phase, Status
from spmdjob.cli.views.words import host_list, line
from spmdjob.decide.failures.cause import blamed
from spmdjob.decide.world import Instance

_UP, _SPARE, _BLAMED, _STARTING, _WAITING, _LEAVING, _ENDED, _ABSENT, _NOT_STARTED = _STATES = (
    "up",
    "spare",
    "failed first",
    "starting",
    "waiting",
    "leaving",
    "ended",
    "no pod",
    "not started",
)
_MARKS = dict(zip(_STATES, "●◌✖◐○▽■··", strict=True))
_COLOURS = ("green", "cyan", "bold red", "cyan", "yellow", "magenta", "blue", "dim", "dim")
_STYLES = dict(zip(_STATES, _COLOURS, strict=True))
_WIDEST_ROW = 64
_ROWS_UNFOLDED = 16
_NOTES_SHOWN = 6
_LONGEST_LIST = 60


def host_map(job: SPMDJob, pods: Mapping[HostId, Instance], width: int) -> Text:
    shape, status = job.spec.shape, job.status or Status()
    islands = (status.of_slice(row.slice) for row in status.islands or ())
    culprits = set(map(_culprit, islands if status.islands else [status]))
    members, absent = at_work(job), _NOT_STARTED if job.machines else _ABSENT
    present = {i: _state(pod, is_member=i.slice in members) for i, pod in pods.items()}
    states = {i: _BLAMED if i in culprits else present.get(i, absent) for i in shape.host_ids()}
    counts = Counter(states.values())
    text = Text.assemble(("Hosts", "bold"))
    for state in filter(counts.get, _STATES):
        text += Text.assemble("  ", (_MARKS[state], _STYLES[state]), f" {counts[state]:,} {state}")
    text += "\n"

    margin = len(shape.last_host.name("")) + 3
    rows = _rows(shape, min(max(width - margin, 8), _WIDEST_ROW))
    usual = counts.most_common(1)[0][0]
    for alike, run in itertools.groupby(rows, lambda row: all(states[i] == usual for i in row)):
        group = list(run)
        hidden = group[1:] if alike and len(rows) > _ROWS_UNFOLDED and len(group) > 2 else []
        for row in group[: len(group) - len(hidden)]:
            text.append(f"{row[0].slice}-{row[0].host}  ".rjust(margin), "dim")
            for host in row:
                text.append(" " * (host.host == 0 and host != row[0]))
                text.append(_MARKS[states[host]], _STYLES[states[host]])
            text.append("\n")
        if hidden:
            text += line(f"{' ' * margin}and {sum(map(len, hidden)):,} more like these", "dim")
    return text + _notes(job.name, pods, states, usual)


def _culprit(status: Status) -> HostId | None:
    """Only while its failure is what the job's state comes of."""
    if stop := status.recovery.stop:
        return blamed(stop.cause) if stop.cause else None
    current = status.phase in (Phase.RESTARTING, Phase.FAILED) and status.failures
    return blamed(status.failures[-1]) if current else None


def _state(pod: Instance, *, is_member: bool) -> str:
    if pod.deleted:
        return _LEAVING
    if pod.finished or pod.ending:
        return _ENDED
    if pod.running:
        return _UP if is_member else _SPARE
    return _WAITING if pod.obstacle or pod.node is None else _STARTING


def _rows(shape: Shape, room: int) -> list[list[HostId]]:
    """Small slices share a row, and a large one takes several."""
    size, hosts = shape.hosts_per_slice, list(shape.host_ids())
    if size <= room:
        step = (room + 1) // (size + 1) * size
        return [hosts[start : start + step] for start in range(0, len(hosts), step)]
    step = room // 8 * 8
    slices = (hosts[start : start + size] for start in range(0, len(hosts), size))
    return [members[start : start + step] for members in slices for start in range(0, size, step)]


def _notes(
    job_name: str, pods: Mapping[HostId, Instance], states: Mapping[HostId, str], usual: str
) -> Text:
    """Names the hosts that differ from most, or that something holds up."""
    groups: dict[tuple[str, str], list[HostId]] = {}
    for host, state in states.items():
        obstacle = pods[host].obstacle if host in pods else None
        if state != usual or obstacle:
            groups.setdefault((state, obstacle.reason if obstacle else ""), []).append(host)
    text = Text()
    for (state, reason), hosts in sorted(groups.items(), key=lambda g: len(g[1]))[:_NOTES_SHOWN]:
        node = pods[hosts[0]].node if len(hosts) == 1 and hosts[0] in pods else None
        names = host_list(job_name, hosts, _LONGEST_LIST) + (f" on {node}" if node else "")
        text += line(f"  {names}: {state}" + (f" ({reason})" if reason else ""))
    return text
