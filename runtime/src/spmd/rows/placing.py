"""From one host's rows to global arrays: the seam between the core and a framework."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from spmd.peers.group import Peers
from spmd.rows import nesting as nest
from spmd.rows.dividing import Extent
from spmd.rows.local_batch import Form, LocalBatch
from spmd.rows.nesting import Path
from spmd.rows.shares import MeshMap, Shares, rows_of
from spmd.wording import nearest_multiples

# For each dimension of an array, the mesh axes that split it.
Spec = tuple[tuple[str, ...], ...]
# Partition specs as the user wrote them, by the path of the leaf or container that each covers.
Specs = Mapping[Path, Sequence[Any]]
# For each local device, the part of a global array that it holds.
Indices = list[tuple[slice, ...]]
# Makes a global array from those parts, in that order. It must not communicate.
Assemble = Callable[[list[NDArray[Any]]], Any]


class Backend(Protocol):
    """What the core needs from a framework, for one mesh."""

    mesh: MeshMap
    extent: Extent
    peers: Peers  # The processes that have devices in the mesh.

    def sharding(self, name: str, shape: tuple[int, ...], spec: Spec) -> tuple[Indices, Assemble]:
        """How arrays of this shape and spec are made. `name` is for errors."""

    def is_intact(self, array: Any) -> bool:
        """Whether an array that the user has had still holds what it was made with."""


class Placer:
    """Places batches of one form. The local rows are those of `blocks`, in order."""

    def __init__(
        self,
        backend: Backend,
        shares: Shares,
        blocks: Sequence[int],
        block_size: int,
        form: Form,
        specs: Specs,
    ) -> None:
        self._backend = backend
        self._form = form
        self._rows = len(blocks) * block_size
        self.batch_bytes = self._rows * sum(d.itemsize * math.prod(row) for d, row in form.leaves)
        offsets = {block * block_size: i * block_size for i, block in enumerate(blocks)}

        def placing(name: str, shape: tuple[int, ...], spec: Spec) -> Callable[[Any], Any]:
            indices, assemble = backend.sharding(name, shape, spec)
            starts = [offsets[rows.start or 0] for rows, *_ in indices]
            tiles = [(slice(s, s + block_size), *index[1:]) for s, index in zip(starts, indices)]
            return lambda local: assemble([local[tile] for tile in tiles])

        batch_size = shares.count * block_size
        paths = nest.paths(form.nesting)
        _require_leaves(specs, paths)
        self._batch_size, self._global_rows = batch_size, rows_of(blocks, block_size)
        self._place_leaves: list[Callable[[Any], Any] | None] = []
        for path, (dtype, row_shape) in zip(paths, form.leaves):
            if dtype.hasobject:
                self._place_leaves.append(None)
                continue
            shape = (batch_size, *row_shape)
            spec = spec_of(path, shape, specs, shares)
            self._place_leaves.append(placing(nest.leaf_name(path), shape, spec))
        self._place_mask = placing("mask", (batch_size,), (shares.axes,))
        self._full_mask: Any = None

    def data(self, batch: LocalBatch | None, step: int) -> Any:
        if batch is None:
            batch = self._form.empty()
        if batch.form != self._form:
            self._form.require(batch.form, f"step {step} of {self._backend.peers.host}")
        arrays = [
            place(padded) if place else self._among_all_rows(leaf)
            for place, leaf, padded in zip(
                self._place_leaves, batch.leaves, batch.padded(self._rows)
            )
        ]
        return nest.unflatten(self._form.nesting, iter(arrays))

    def _among_all_rows(self, leaf: NDArray[Any]) -> NDArray[Any]:
        """Row i of a host's column is row i of the arrays, or None where the host has read none."""
        column = np.full(self._batch_size, None, object)
        column[self._global_rows[: len(leaf)]] = leaf
        return column

    def mask(self, real_rows: int) -> Any:
        """True for the first `real_rows` local rows. Nearly every step can reuse the full one."""
        full = real_rows == self._rows
        if full and self._full_mask is not None and self._backend.is_intact(self._full_mask):
            return self._full_mask
        mask = self._place_mask(np.arange(self._rows) < real_rows)
        if full:
            self._full_mask = mask
        return mask


def _require_leaves(specs: Specs, paths: list[Path]) -> None:
    for prefix in specs:
        if not any(path[: len(prefix)] == prefix for path in paths):
            raise ValueError(
                f"specs has an entry for {nest.leaf_name(prefix)}, but the batch holds only "
                f"{', '.join(map(nest.leaf_name, paths))}"
            )


def spec_of(
    path: Path, shape: tuple[int, ...], specs: Specs, shares: Shares, root: str = "data"
) -> Spec:
    stated = next((specs[path[:n]] for n in range(len(path), -1, -1) if path[:n] in specs), None)
    if stated is None:
        return (shares.axes,)
    name, mesh = nest.leaf_name(path, root), shares.mesh
    spec = tuple(mesh.named(f"an entry in the spec of {name}", entry) for entry in stated)
    mesh.named(f"the spec of {name}", [axis for entry in spec for axis in entry])
    if (spec[0] if spec else ()) != shares.axes:
        raise ValueError(
            f"the spec of {name} is {tuple(stated)}; its first entry must be the batch axes, "
            f"{shares.axes}"
        )
    if len(spec) > len(shape):
        raise ValueError(
            f"the spec of {name} has {len(spec)} entries, but its shape is {list(shape)}; "
            "give that leaf a spec of its own, or none"
        )
    for dimension, (size, axes) in enumerate(zip(shape, spec)):
        if size % mesh.parts(axes):
            raise ValueError(
                f"dimension {dimension} of {name} has size {size}, which does not split over the "
                f"{mesh.parts(axes)} positions of {' x '.join(axes)}; "
                f"use {nearest_multiples(size, mesh.parts(axes))}"
            )
    return spec
