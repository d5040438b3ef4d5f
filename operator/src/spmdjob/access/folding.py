"""Merges hosts' lines into one stream, in which a line that several printed stands once. No I/O.

No line is lost, and each host's lines keep their order.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

from spmdjob.api.shape import HostId


@dataclass(frozen=True, slots=True)
class LogLine:
    hosts: tuple[HostId, ...]
    """Those that printed it. There is one unless lines are folded."""
    text: str
    time: float
    """Seconds since the epoch, by the clock of the first host's node."""
    unfinished: bool = False
    """It is a state of a progress bar, which the host's next line that `goes_on` replaces."""

    @property
    def goes_on(self) -> bool:
        """Whether it starts with a carriage return, and so draws over an unfinished line."""
        return self.text.startswith("\r")


class Folder:
    """A line waits until it is due, or until all the hosts have printed it."""

    def __init__(self, hosts: int, *, fold: bool) -> None:
        self._hosts, self._fold = hosts, fold
        self._waiting: dict[HostId, deque[tuple[float, LogLine]]] = {}
        self._texts: dict[HostId, Counter[str]] = {}

    def add(self, line: LogLine, due: float) -> None:
        (host,) = line.hosts
        self._waiting.setdefault(host, deque()).append((due, line))
        self._texts.setdefault(host, Counter())[line.text] += 1

    def take(self, now: float) -> Iterator[LogLine]:
        while self._waiting:
            heads = {host: queue[0][1] for host, queue in self._waiting.items()}
            first = min(heads.values(), key=lambda line: (line.time, line.hosts))
            all_agree = len(heads) == self._hosts and len({h.text for h in heads.values()}) == 1
            if not all_agree and all(queue[0][0] > now for queue in self._waiting.values()):
                return
            if not self._fold:
                yield self._pop(first.hosts[0])
                continue
            # A host that has yet to come to this line goes first, so that it can join it.
            behind = (
                h for i, h in heads.items() if h.text != first.text and self._texts[i][first.text]
            )
            text = next(behind, first).text
            lines = [self._pop(host) for host in sorted(heads) if heads[host].text == text]
            hosts = tuple(line.hosts[0] for line in lines)
            yield LogLine(hosts, text, lines[0].time, all(line.unfinished for line in lines))

    def _pop(self, host: HostId) -> LogLine:
        _, line = self._waiting[host].popleft()
        self._texts[host][line.text] -= 1
        if not self._texts[host][line.text]:
            del self._texts[host][line.text]
        if not self._waiting[host]:
            del self._waiting[host]
        return line
