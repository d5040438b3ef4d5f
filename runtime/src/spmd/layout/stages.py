"""A pipeline's sizes and its timetable. `pipeline` and `spmdjob plan` both take them from here.

A *stage* is one position on a mesh axis. In each *tick*, every stage puts one microbatch through
some of its layers, and hands it to the next. A microbatch passes all the stages once in each
*round*. With several rounds the schedule is circular: microbatches enter in groups of as many as
there are stages, so that the first is back at stage 0 just as the group's last has left it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spmd.arguments import whole_number
from spmd.wording import count, nearest_multiples


@dataclass(frozen=True)
class Timetable:
    stages: int
    microbatches: int
    rounds: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, whole_number(name, value, 1))

    @property
    def group(self) -> int:
        """The microbatches that go through all their rounds before any other enters."""
        return self.stages if self.rounds > 1 else self.microbatches

    @property
    def ticks(self) -> int:
        return self.microbatches * self.rounds + self.stages - 1

    @property
    def bubble(self) -> float:
        """The share of the ticks in which a stage has no microbatch."""
        return (self.stages - 1) / self.ticks

    def work(self) -> tuple[NDArray[np.bool_], NDArray[np.int32], NDArray[np.int32]]:
        """For each stage and tick: whether it is busy, its microbatch, and that one's round.

        An idle stage is given the nearest work that it has.
        """
        turn = np.arange(self.ticks) - np.arange(self.stages)[:, np.newaxis]
        nearest = np.clip(turn, 0, self.microbatches * self.rounds - 1).astype(np.int32)
        passes, in_group = np.divmod(nearest, self.group)
        groups, round_ = np.divmod(passes, self.rounds)
        return turn == nearest, groups * self.group + in_group, round_

    def check_batch(self, batch: int | None, shards: int = 1) -> None:
        """`shards` is the number of parts that the mesh splits the batch into."""
        unit = self.stages if self.rounds > 1 else 1
        if self.microbatches % unit:
            fitting = _nearest(self.microbatches, _fitting(batch, shards, unit)) if batch else ""
            others = nearest_multiples(self.microbatches, unit) + ", and another batch" * bool(
                batch
            )
            raise ValueError(
                f"with {self.rounds} rounds, microbatches must be a multiple of the "
                f"{self.stages} stages, and is {self.microbatches}; use {fitting or others}"
            )
        if batch is not None:
            check_microbatches(batch, self.microbatches, shards, unit)

    def check_layers(self, layers: int) -> None:
        """`layers` counts over all rounds."""
        parts = self.stages * self.rounds
        if layers and layers % parts == 0:
            return
        fixes = [f"{nearest_multiples(layers, parts)} layers"]
        if layers % self.rounds == 0 and layers:
            fixes.append(
                f"a stage count of {_nearest(self.stages, _divisors(layers // self.rounds))}"
            )
        rounds = f" in each of {self.rounds} rounds" * (self.rounds > 1)
        raise ValueError(
            f"a stack of {count(layers, 'layer')} does not split over "
            f"{count(self.stages, 'stage')}{rounds}; use {', or '.join(fixes)}"
        )


def check_microbatches(batch: int, microbatches: int, shards: int = 1, unit: int = 1) -> None:
    """Every data shard must have the same rows in every microbatch.

    Only multiples of `unit` are suggested as the number of microbatches.
    """
    if batch and batch % (microbatches * shards) == 0:
        return
    fixes = [f"a batch of {nearest_multiples(batch, microbatches * shards)}"]
    if fitting := _nearest(microbatches, _fitting(batch, shards, unit)):
        fixes.insert(0, f"{fitting} for microbatches")
    over = f", each over {shards} data shards" * (shards > 1)
    raise ValueError(
        f"a batch of {count(batch, 'row')} does not split into {microbatches} microbatches{over}; "
        f"use {', or '.join(fixes)}"
    )


def _fitting(batch: int, shards: int, unit: int) -> list[int]:
    """The numbers of microbatches that this batch can be cut into."""
    return [] if batch % shards else [n for n in _divisors(batch // shards) if n % unit == 0]


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _nearest(wanted: int, ascending: Sequence[int]) -> str:
    """The one below and the one above, where there are such."""
    below = [n for n in ascending if n < wanted][-1:]
    above = [n for n in ascending if n > wanted][:1]
    return " or ".join(map(str, below + above))
