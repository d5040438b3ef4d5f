"""Steps, and which pass over data each one came from. No I/O.

A *pass* is one iteration over a Loader or a feed. Several may be under way, such as the training's
and an evaluation's inside it. The script never says which is which, so it is inferred here.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

# What must stay the same for step k to mean the same batch, by the names that users know.
DataOrder = Mapping[str, Any]

_ENDED_KEPT = 4


class Step(NamedTuple):
    """A step's number, its batch as global arrays, and which rows hold real examples."""

    step: int
    data: Any
    mask: Any


@dataclass(eq=False)
class Pass:
    order: DataOrder
    step: int | None = None  # The last that it handed over.


class Passes:
    def __init__(self) -> None:
        self._under_way: list[Pass] = []  # The training's first.
        self._ended: list[Pass] = []  # The last few, latest first.

    def begin(self, order: DataOrder) -> Pass:
        self._under_way.append(begun := Pass(order))
        return begun

    def end(self, ended: Pass) -> None:
        self._under_way.remove(ended)
        self._ended = [ended, *self._ended][:_ENDED_KEPT]

    def is_the_training(self, candidate: Pass) -> bool:
        return candidate is self._under_way[0]

    def was_trained(self, step: int) -> None:
        """A pass that is behind a trained step is not the training, though it may have begun first.

        Such is an iterator that was kept after one look at a batch. Its step must not be the job's.
        """
        self._under_way.sort(key=lambda candidate: (candidate.step or 0) < step)

    def order_of(self, step: int) -> DataOrder | None:
        """The order of the data that the script took this step from, if it came from a pass."""
        at_step = [candidate for candidate in self._under_way if candidate.step == step]
        # A script that looks a few batches ahead has been handed later steps than it has trained.
        ahead = [candidate for candidate in self._under_way if (candidate.step or 0) > step]
        ended = [candidate for candidate in self._ended if candidate.step == step]
        return next((candidate.order for candidate in (*at_step, *ahead, *ended)), None)
