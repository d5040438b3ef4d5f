"""The one place where a step is handed to the user's loop, and who gets to know.

The loop passes only plain numbers between a Loader and a Checkpointer. This module is how the
Checkpointer still learns which data a step came from, and gets to act during an evaluation.
"""

from __future__ import annotations

import atexit
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakSet

from spmd import reporting
from spmd.gang import Gang

# What must stay the same for step k to mean the same batch, by the names that users know.
DataOrder = Mapping[str, Any]


class Step(NamedTuple):
    """A step's number, its batch as global arrays, and which rows hold real examples."""

    step: int
    data: Any
    mask: Any


class Watcher(NamedTuple):
    # Data is about to be fed from this step on.
    data_starts: Callable[[DataOrder, int], None]
    # Every member of the gang is about to be handed the same step.
    before_step: Callable[[Gang], None]


@dataclass(eq=False)
class _Pass:
    order: DataOrder
    step: int | None = None


watchers: list[Watcher] = []
_passes: list[_Pass] = []  # Those under way, outermost first.
_ended: list[_Pass] = []  # The last few, latest first.
_ENDED_KEPT = 4
_loops: WeakSet[Generator[Step, None, None]] = WeakSet()


@atexit.register
def _end_loops() -> None:
    """A prefetch thread that is inside a transfer when the interpreter ends aborts the process."""
    for loop in list(_loops):
        with suppress(ValueError):  # Another thread is in it.
            loop.close()


def announce(order: DataOrder, start_step: int) -> None:
    for watcher in watchers:
        watcher.data_starts(order, start_step)


def hand_over(
    steps: Generator[Step, None, None], order: DataOrder, gang: Gang
) -> Generator[Step, None, None]:
    loop = _hand_over(steps, order, gang)
    _loops.add(loop)
    return loop


def _hand_over(
    steps: Generator[Step, None, None], order: DataOrder, gang: Gang
) -> Generator[Step, None, None]:
    current = _Pass(order)
    _passes.append(current)
    try:
        with closing(steps):
            asked = _own_clock()
            for step in steps:
                waited = _own_clock() - asked
                for watcher in watchers:
                    watcher.before_step(gang)
                current.step = step.step
                reporting.progress.report(step.step if current is _passes[0] else None, waited)
                yield step
                asked = _own_clock()
    finally:
        _passes.remove(current)
        _ended[:] = [current, *_ended][:_ENDED_KEPT]


def _own_clock() -> float:
    """It stands still during a wait for other hosts, whose slow input is not this host's."""
    return time.monotonic() - Gang.seconds_in_rounds


def was_trained(step: int) -> None:
    """A pass that is behind a trained step is not the training, though it may have begun first.

    Such is an iterator that was kept after one look at a batch. Its step must not be the job's.
    """
    _passes.sort(key=lambda candidate: (candidate.step or 0) < step)


def order_of(step: int) -> DataOrder | None:
    """The order of the data that the loop took this step from, if it came through here."""
    at_step = [candidate for candidate in _passes if candidate.step == step]
    # A loop that looks a few batches ahead has been handed later steps than it has trained.
    ahead = [candidate for candidate in _passes if (candidate.step or 0) > step]
    ended = [candidate for candidate in _ended if candidate.step == step]
    return next((candidate.order for candidate in (*at_step, *ahead, *ended)), None)
