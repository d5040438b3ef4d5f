"""Groups the hosts of a stalled job by where they are, to find the one that the others wait for."""

import re
from collections import Counter
from dataclasses import dataclass

from spmd_supervisor import wire
from spmdjob.api.shape import HostId
from spmdjob.gang.world import Host, World, name_hosts

_GROUPS_SHOWN = 4
_CHARACTERS_PER_GROUP = 1800
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x[0-9a-f]+.*\n", re.MULTILINE)
_FRAME = re.compile(r'File "([^"\n]{1,500})", line (\d+) in (\S+)')
_FRAMEWORK = re.compile(r"/(jax|jaxlib|torch|torch_xla)/")
_LIBRARY = re.compile(r"/(site-packages|dist-packages|python3\.\d+|spmd)/")


@dataclass(frozen=True)
class Diagnosis:
    culprit: HostId | None
    summary: str
    detail: str


@dataclass(frozen=True)
class _Place:
    """Hosts are alike if their main threads are. Other threads come and go."""

    # A whole sentence about a host that has no stack to show.
    absence: str = ""
    main_thread: str = ""


def diagnose(job_name: str, world: World, attempt: int, request: int) -> Diagnosis:
    groups: dict[_Place, list[HostId]] = {}
    for host_id, host in sorted(world.hosts.items()):
        groups.setdefault(_place(host, attempt, request), []).append(host_id)
    reports = world.reports(attempt)

    def oddness(place: _Place) -> tuple[bool, int, bool, int]:
        """Oddest first: absent, then fewest, then outside the framework, then behind."""
        steps = [reports[i].step or 0 for i in groups[place] if i in reports]
        waits = _is_in_framework(place.main_thread)
        return not place.absence, len(groups[place]), waits, min(steps, default=0)

    places = sorted(groups, key=oddness)
    first = places[0]
    sections = []
    for place in places[:_GROUPS_SHOWN]:
        text = place.absence or _all_threads(reports[groups[place][0]].stacks)
        sections.append(f"{name_hosts(job_name, groups[place])}:\n{text}")
    if len(places) > _GROUPS_SHOWN:
        sections.append(f"The other hosts are in {len(places) - _GROUPS_SHOWN} more places.")
    detail = "\n\n".join(sections)

    if len(places) == 1:
        return Diagnosis(
            None, f"all hosts are alike, so none is blamed: each {_where(first)}", detail
        )
    if oddness(first) == oddness(places[1]):
        return Diagnosis(None, f"the hosts are in {len(places)} places and none stands out", detail)
    return Diagnosis(groups[first][0], f"it {_where(first)}, unlike the others", detail)


def _place(host: Host, attempt: int, request: int) -> _Place:
    report = host.report_of(attempt)
    if report is not None and report.succeeded:
        return _Place("has exited 0")
    if report is not None and report.state == wire.RESOLVING:
        return _Place(f"has not started ({report.notice})")
    if report is None or report.stacks_request != request:
        return _Place("does not answer")
    if not report.stacks:
        return _Place("runs no Python process that gives its stack")
    if not all(map(_THREAD.search, report.stacks.split(wire.NEXT_PROCESS))):
        return _Place("is stopped, or stuck in the kernel")
    return _Place(main_thread="\n".join(_main_threads(report.stacks)))


def _main_threads(stacks: str) -> list[str]:
    """Of a host's processes, the odd one first, and equal ones once."""
    counts = Counter(_THREAD.split(one)[-1].rstrip() for one in stacks.split(wire.NEXT_PROCESS))
    return sorted(counts, key=lambda thread: (counts[thread], _is_in_framework(thread), thread))


def _is_in_framework(thread: str) -> bool:
    return bool(_FRAMEWORK.search(thread.lstrip().partition("\n")[0]))


def _all_threads(stacks: str) -> str:
    """The main thread first, and equal threads once. Innermost calls come first in each."""
    threads = [*_main_threads(stacks), *(thread.rstrip() for thread in _THREAD.split(stacks)[1:])]
    text = "\n  Another thread:\n".join(dict.fromkeys(threads))
    if len(text) <= _CHARACTERS_PER_GROUP:
        return text
    return text[:_CHARACTERS_PER_GROUP].rpartition("\n")[0] + "\n  ..."


def _where(place: _Place) -> str:
    frames = _FRAME.findall(place.main_thread)
    if not frames:
        return place.absence or "runs no Python code"
    path, line, function = next((f for f in frames if not _LIBRARY.search(f[0])), frames[0])
    return f"is in {function} at {path.rpartition('/')[2]}:{line}"
