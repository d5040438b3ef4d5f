"""From what hosts' logs hold to the one stream that is shown. No I/O."""

import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from spmd_supervisor.command import redraws
from spmdjob.access.folding import Folder, LogLine
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import MAX_HOSTS, HostId

# How far apart equal lines may be and still be folded. Live, every other line waits that long.
_PAST_FOLD_SECONDS, _LIVE_FOLD_SECONDS = 5, 1
_BROKEN_OFF = redraws.BREAK.decode().removesuffix("\n")
_UP = "\x1b[A"


@dataclass(frozen=True)
class Wanted:
    hosts: Sequence[HostId]
    attempt: int | None = None
    # The last lines of each host's past.
    tail: int | None = None
    fold: bool = True
    # How many of the hosts are read at a time. Which ones follows the job's members.
    most: int = MAX_HOSTS


class Held:
    """Live lines, while they wait to be folded. A change of the job waits as long as a line does,
    so that it follows what led to it."""

    def __init__(self, hosts: int, *, fold: bool) -> None:
        self._delay = _LIVE_FOLD_SECONDS if hosts else 0
        self._lines = Folder(hosts, fold=fold)
        self._changes = deque[tuple[float, SPMDJob]]()

    def add(self, news: SPMDJob | list[LogLine], now: float) -> None:
        if isinstance(news, SPMDJob):
            self._changes.append((now + self._delay, news))
        else:
            for line in news:
                self._lines.add(line, now + self._delay)

    def take(self, now: float) -> Iterator[SPMDJob | list[LogLine]]:
        while self._changes and self._changes[0][0] <= now:
            due, job = self._changes.popleft()
            yield list(self._lines.take(due))
            yield job
        if lines := list(self._lines.take(now)):
            yield lines


def as_line(host: HostId, text: str, time: float) -> LogLine:
    unfinished = text.endswith(_BROKEN_OFF)
    text = text.removesuffix(_BROKEN_OFF if unfinished else "\r")
    if text.startswith("\r") and _UP in text:
        # A bar below another, as tqdm nests them: the cursor goes back up after each state.
        unfinished |= text.rstrip("\r").endswith(_UP)
        text = text.replace(_UP, "")
    return LogLine((host,), text, time, unfinished)


def merged(each: Sequence[list[LogLine]], *, fold: bool) -> list[LogLine]:
    """Each host's past, in order of time."""
    folder, lines = Folder(len(each), fold=fold), list[LogLine]()
    for line in heapq.merge(*each, key=lambda line: line.time):
        lines += folder.take(line.time)
        folder.add(line, line.time + _PAST_FOLD_SECONDS)
    return [*lines, *folder.take(math.inf)]


def last_drawn(lines: list[LogLine], tail: int | None) -> list[LogLine]:
    """The last of one host's lines, less the old states of its progress bars."""
    kept, drawn_over = [], False
    for line in reversed(lines):
        if not (line.unfinished and drawn_over):
            kept.append(line)
        drawn_over = line.goes_on or (drawn_over and not line.unfinished)
    return kept[:tail][::-1]
