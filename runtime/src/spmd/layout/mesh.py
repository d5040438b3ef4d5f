"""From a list of devices to a mesh: a search inside each slice, and slices side by side."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.layout.axes import Axis, fit_axes
from spmd.layout.search import lay_out_box
from spmd.layout.tpus import wraparound


class Place(NamedTuple):
    """Where a device is. Only a TPU has `coords`: its chip's x, y and z, and its core."""

    slice: int
    process: int
    kind: str = ""
    coords: tuple[int, ...] | None = None


# Given the indices of one slice's devices and the sizes inside a slice, arranges those indices.
SliceLayout = Callable[[list[int], list[int]], NDArray[np.int64]]


def lay_out(
    places: Sequence[Place], axes: Sequence[Axis], slice_layout: SliceLayout | None = None
) -> NDArray[np.int64]:
    """An array in the mesh's shape, of indices into `places`.

    Along an axis that spans slices, each slice's devices are adjacent, so that a ring crosses the
    slower network between slices as seldom as it can.
    """
    by_slice = defaultdict(list)
    for index, place in enumerate(places):
        by_slice[place.slice].append(index)
    slices = [by_slice[key] for key in sorted(by_slice)]
    if len({len(members) for members in slices}) != 1:
        counts = [len(members) for members in slices]
        raise ValueError(f"a mesh needs equally many devices from each slice, but has {counts}")
    fitted = fit_axes(axes, len(places), len(slices))
    sizes = [axis.size_in_slice for axis in fitted]
    blocks = [
        slice_layout(members, sizes) if slice_layout else _lay_out_slice(places, members, sizes)
        for members in slices
    ]
    stacked = np.reshape(blocks, [axis.slices for axis in fitted] + sizes)
    paired = [i + offset for i in range(len(sizes)) for offset in (0, len(sizes))]
    return stacked.transpose(paired).reshape([axis.size for axis in fitted])


def _lay_out_slice(
    places: Sequence[Place], members: list[int], sizes: list[int]
) -> NDArray[np.int64]:
    box = _as_box(places, members)
    if box is None:
        # With no torus to follow, the fast links are those inside a host.
        return np.reshape(sorted(members, key=lambda index: places[index].process), sizes)
    processes = np.reshape([places[index].process for index in box.ravel().tolist()], box.shape)
    wraps = wraparound(places[members[0]].kind, box.shape[:-1])
    return box.ravel()[lay_out_box(processes, wraps, sizes)]


def _as_box(places: Sequence[Place], members: list[int]) -> NDArray[np.int64] | None:
    """The members by their coordinates, or None unless they fill a box."""
    if any(places[index].coords is None for index in members):
        return None
    coords = np.array([places[index].coords for index in members])
    coords -= coords.min(axis=0)
    shape = (coords.max(axis=0) + 1).tolist()
    if math.prod(shape) != len(members):
        return None
    box = np.full(shape, -1)
    box[tuple(coords.T)] = members
    return box if box.min() >= 0 else None
