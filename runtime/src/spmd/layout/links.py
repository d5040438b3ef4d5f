"""The model by which layouts are compared: the load that a mesh axis puts on the busiest link.

Every device sends one flow to each of its two ring neighbours, in all of the axis's rings at once.
A flow takes a shortest path, along x, then y, then z, and does not wrap around on a tie.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spmd.layout.tpus import wraparound


def kind_wired_like(coords: Sequence[Sequence[int]]) -> str:
    """A kind with the same wraparound, from each device's x, y, z and core, if none is known.

    The only flat slice of a 3D generation has four chips, and those wrap in no generation.
    """
    if any(z for _, _, z, _ in coords):
        return "v4"
    return "v3" if any(core for *_, core in coords) else "v5e"


def busiest_links(
    rings: NDArray[np.int64], sides: Sequence[int], wraps: Sequence[bool]
) -> list[int]:
    """For each direction, the most flows on one directed link.

    `rings` holds chip coordinates, with the shape (rings, devices in a ring, directions).
    """
    here = rings.reshape(-1, len(sides))
    after = np.roll(rings, -1, axis=1).reshape(here.shape)
    position, goal = np.concatenate([here, after]), np.concatenate([after, here])
    loads = []
    for direction, side in enumerate(sides):
        hops = goal[:, direction] - position[:, direction]
        if wraps[direction]:
            hops = np.where(2 * abs(hops) > side, hops - np.sign(hops) * side, hops)
        # Link i joins chips i and i + 1. Each flow marks where its run of links begins and ends,
        # on a line laid out twice so that runs which wrap stay in one piece.
        first = (position[:, direction] + np.minimum(hops, 0)) % side
        position[:, direction] = 0
        lane = 2 * np.ravel_multi_index(tuple(position.T), tuple(sides)) + (hops < 0)
        lanes, lane = np.unique(lane, return_inverse=True)
        begins, size = lane * 2 * side + first, len(lanes) * 2 * side
        marks = np.bincount(begins, minlength=size) - np.bincount(
            begins + abs(hops), minlength=size
        )
        loads.append(int(marks.cumsum().reshape(-1, 2, side).sum(axis=1).max()))
        position[:, direction] = goal[:, direction]
    return loads


def link_loads(coords: NDArray[np.int64], kind: str) -> tuple[int, ...]:
    """Each axis's load, in mesh order. `coords` has the shape (*mesh shape, directions)."""
    chips = coords.reshape(-1, coords.shape[-1])
    coords = coords - chips.min(axis=0)
    sides = (np.ptp(chips, axis=0) + 1).tolist()
    wraps = wraparound(kind, sides)
    loads = []
    for axis, size in enumerate(coords.shape[:-1]):
        rings = np.moveaxis(coords, axis, -2).reshape(-1, size, len(sides))
        loads.append(max(busiest_links(rings, sides, wraps)))
    return tuple(loads)
