"""Hosts' progress bars: the lines that are still being redrawn, and when each is shown."""

from collections.abc import Iterable, Iterator

from spmdjob.access.folding import LogLine
from spmdjob.api.shape import HostId

# Where lines cannot be redrawn, a bar is shown after a tenth of its age, so that a long one does
# not fill a pipeline's log.
_AGE_SHARE, _SHORTEST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 0.1, 0.9, 60


def drawn(text: str) -> str:
    """What a terminal would have left of a line."""
    return text.rstrip("\r").rpartition("\r")[2]


class Bars:
    def __init__(self, *, in_place: bool) -> None:
        """`in_place` is for a terminal, which shows `moving` below the finished lines."""
        self._in_place = in_place
        self._unshown: dict[HostId, LogLine] = {}
        # For each host's bar: when it began, and when to show it next.
        self._pace: dict[HostId, tuple[float, float]] = {}

    def sift(self, lines: Iterable[LogLine]) -> Iterator[LogLine]:
        """The lines to print for good."""
        for line in lines:
            if line.unfinished and not self._is_due(line):
                self._unshown |= dict.fromkeys(line.hosts, line)
                continue
            for host in line.hosts if line.unfinished or line.goes_on else ():
                self._unshown.pop(host, None)
                if not line.unfinished:
                    self._pace.pop(host, None)
            yield line

    def moving(self) -> list[LogLine]:
        """Each bar's latest state, unless it has been printed. Equal ones stand once."""
        alike: dict[str, list[HostId]] = {}
        for host, line in sorted(self._unshown.items()):
            alike.setdefault(drawn(line.text), []).append(host)
        return [LogLine(tuple(hs), text, self._unshown[hs[0]].time) for text, hs in alike.items()]

    def _is_due(self, line: LogLine) -> bool:
        began, due = self._pace.get(line.hosts[0], (line.time, line.time))
        if self._in_place or line.time < due:
            return False
        gap = min(
            max(_AGE_SHARE * (line.time - began), _SHORTEST_GAP_SECONDS), _LONGEST_GAP_SECONDS
        )
        self._pace |= dict.fromkeys(line.hosts, (began, line.time + gap))
        return True
