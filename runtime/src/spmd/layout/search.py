"""The search for a layout of a box of chips.

Each mesh axis takes a factor of every side of the box, and of a chip's devices. Inner axes choose
first and get the finest strides. An axis's rings are then all copies of one tour of a small grid,
so one ring is enough to know their load, and reordering one axis leaves the others' loads alone.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.layout.links import busiest_links

Shape = tuple[int, ...]


class _Partial(NamedTuple):
    """The inner axes laid out so far, innermost first."""

    loads: Shape
    hosts: Shape
    rings: tuple[NDArray[np.int64], ...]


def lay_out_box(
    processes: NDArray[np.int64], wraps: Sequence[bool], sizes: Sequence[int]
) -> NDArray[np.int64]:
    """For each mesh position, a flat index into `processes`, which is (x, y, z, device on chip).

    The lowest link loads win, innermost axis first. Among equals, inner axes stay on the fewest
    hosts, because hosts that an inner axis joins all have to read the same rows.
    """
    box = processes.shape
    # What the outer axes can still do depends only on the strides that the inner ones leave.
    partials: dict[Shape, _Partial] = {(1,) * len(box): _Partial((), (), ())}
    for size in reversed(sizes):
        longer: dict[Shape, _Partial] = {}
        for strides, partial in partials.items():
            for factors in _factorings(size, [side // s for side, s in zip(box, strides)]):
                load, ring = _best_ring(box, tuple(wraps), strides, factors)
                hosts = len(np.unique(processes[tuple(ring.T)]))
                option = _Partial(
                    (*partial.loads, load), (*partial.hosts, hosts), (*partial.rings, ring)
                )
                left = tuple(stride * factor for stride, factor in zip(strides, factors))
                if left not in longer or option[:2] < longer[left][:2]:
                    longer[left] = option
        lowest = min(option.loads for option in longer.values())
        partials = {left: option for left, option in longer.items() if option.loads == lowest}
    flat = np.zeros((), np.int64)
    for ring in partials[box].rings:
        flat = np.add.outer(np.ravel_multi_index(tuple(ring.T), box), flat)
    return flat


def _factorings(size: int, sides: Sequence[int]) -> Iterator[Shape]:
    """Every way to write `size` as a product of one divisor of each side."""
    if not sides:
        if size == 1:
            yield ()
        return
    common = math.gcd(size, sides[0])
    for factor in range(common, 0, -1):
        if common % factor == 0:
            for rest in _factorings(size // factor, sides[1:]):
                yield (factor, *rest)


def _best_ring(
    box: Shape, wraps: tuple[bool, ...], strides: Shape, factors: Shape
) -> tuple[int, NDArray[np.int64]]:
    """The axis's load, and the places of its first ring."""
    *grid, on_chip = factors
    closes = tuple(wraps[i] and strides[i] * grid[i] == box[i] for i in range(len(grid)))
    # A hop of stride s runs beside s - 1 other rings, and rings that share chips share links.
    sharing = box[-1] // on_chip
    options = [
        (sharing * max(load * stride for load, stride in zip(loads, strides)), tour)
        for loads, tour in _tours(tuple(grid), closes)
    ]
    load, tour = min(options, key=lambda option: option[0])
    devices = np.tile(np.arange(on_chip), len(tour))
    return load, np.column_stack([tour.repeat(on_chip, axis=0), devices]) * np.array(strides)


@functools.lru_cache(maxsize=256)
def _tours(grid: Shape, wraps: tuple[bool, ...]) -> list[tuple[list[int], NDArray[np.int64]]]:
    """Closed tours of a grid, each with its load in every direction."""
    tours = []
    for order in itertools.permutations(i for i, side in enumerate(grid) if side > 1):
        tour = _closed_snake(grid, order)
        loads = busiest_links(tour[np.newaxis], grid, wraps)
        tours.append((loads, tour))
        if max(loads) <= 1:
            break
    return tours


def _closed_snake(grid: Shape, order: Shape) -> NDArray[np.int64]:
    """Sweep rows along `order[0]`, and come home along the first column.

    A row is itself a snake through the other directions. With an even number of rows, every hop
    is to a neighbour.
    """
    if len(order) < 2:
        return _snake(grid, order)
    rows, row = _snake(grid, order[:1]), _snake(grid, order[1:])
    sweeps = [start + (row[:0:-1] if i % 2 else row[1:]) for i, start in enumerate(rows)]
    return np.concatenate([rows[:1], *sweeps, rows[:0:-1]])


def _snake(grid: Shape, order: Shape) -> NDArray[np.int64]:
    """An open path from the origin through the given directions, the last one fastest."""
    path = np.zeros((1, len(grid)), np.int64)
    for direction in reversed(order):
        hop = np.eye(len(grid), dtype=np.int64)[direction]
        layers = [(path[::-1] if i % 2 else path) + i * hop for i in range(grid[direction])]
        path = np.concatenate(layers)
    return path
