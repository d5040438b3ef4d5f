"""The steps that a script wants left out. No I/O."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator
from typing import Any, Union

from spmd.arguments import whole_number

Skip = Union[int, range, Iterable[Union[int, range]]]


class Skipped:
    def __init__(self, skip: Skip) -> None:
        given: Any = [skip] if isinstance(skip, (numbers.Number, range, str)) else skip
        self.runs: list[tuple[int, int]] = []
        for first, stop in sorted(run for entry in given for run in _runs(entry)):
            if self.runs and first <= self.runs[-1][1]:
                first, last_stop = self.runs.pop()
                stop = max(stop, last_stop)
            self.runs.append((first, stop))

    def __contains__(self, step: int) -> bool:
        return any(first <= step < stop for first, stop in self.runs)

    def others(self, start: int, stop: int | None) -> Iterator[tuple[int, int | None]]:
        """The runs of steps from `start` up to `stop` that are not skipped."""
        for first, after in self.runs:
            if stop is not None and first >= stop:
                break
            if start < first:
                yield start, first
            start = max(start, after)
        if stop is None or start < stop:
            yield start, stop


def _runs(entry: Any) -> list[tuple[int, int]]:
    if isinstance(entry, range) and entry.step == 1 and entry:
        return [(whole_number("a step in skip", entry.start, 0), entry.stop)]
    steps = entry if isinstance(entry, range) else [entry]
    return [(whole_number("a step in skip", step, 0), int(step) + 1) for step in steps]
