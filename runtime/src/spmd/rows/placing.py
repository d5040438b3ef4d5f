"""From one host's rows to global arrays: the seam between the core and a framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from spmd.gang import Gang
from spmd.rows import nesting as nest
from spmd.rows.local_batch import Form, LocalBatch
from spmd.rows.nesting import Path
from spmd.rows.shares import MeshMap, Shares, nearest_multiples

# For each dimension of an array, the mesh axes that split it.
Spec = tuple[tuple[str, ...], ...]
# Partition specs as the user wrote them, by the path of the leaf or container that each covers.
Specs = Mapping[Path, Sequence[Any]]
# Gives the part of a global array at an index, for any index that a local device holds.
Tiles = Callable[[tuple[slice, ...]], NDArray[Any]]


class Backend(Protocol):
    """What the core needs from a framework, for one mesh."""

    mesh: MeshMap
    gang: Gang  # The processes that have devices in the mesh.

    def assembler(self, name: str, shape: tuple[int, ...], spec: Spec) -> Callable[[Tiles], Any]:
        """A function that makes a global array from local tiles. It must not communicate."""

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
        self._block_size = block_size
        self._rows = len(blocks) * block_size
        self._offsets = {block * block_size: i * block_size for i, block in enumerate(blocks)}
        batch_size = shares.count * block_size
        paths = nest.paths(form.nesting)
        _require_leaves(specs, paths)
        self._assemblers = []
        for path, (_, row_shape) in zip(paths, form.leaves):
            shape = (batch_size, *row_shape)
            spec = _spec_of(path, shape, specs, shares)
            self._assemblers.append(backend.assembler(nest.leaf_name(path), shape, spec))
        self._assemble_mask = backend.assembler("mask", (batch_size,), (shares.axes,))
        self._full_mask: Any = None

    def data(self, batch: LocalBatch | None, step: int) -> Any:
        if batch is None:
            batch = self._form.empty()
        self._form.require(batch.form, f"step {step} of {self._backend.gang.host}")
        pairs = zip(self._assemblers, batch.padded(self._rows))
        arrays = [assemble(self._tiles(leaf)) for assemble, leaf in pairs]
        return nest.unflatten(self._form.nesting, iter(arrays))

    def mask(self, real_rows: int) -> Any:
        """True for the first `real_rows` local rows. Nearly every step can reuse the full one."""
        full = real_rows == self._rows
        if full and self._full_mask is not None and self._backend.is_intact(self._full_mask):
            return self._full_mask
        mask = self._assemble_mask(self._tiles(np.arange(self._rows) < real_rows))
        if full:
            self._full_mask = mask
        return mask

    def _tiles(self, local: NDArray[Any]) -> Tiles:
        def tile(index: tuple[slice, ...]) -> NDArray[Any]:
            first = self._offsets[index[0].start or 0]
            return local[(slice(first, first + self._block_size), *index[1:])]

        return tile


def _require_leaves(specs: Specs, paths: list[Path]) -> None:
    for prefix in specs:
        if not any(path[: len(prefix)] == prefix for path in paths):
            raise ValueError(
                f"specs has an entry for {nest.leaf_name(prefix)}, but the batch holds only "
                f"{', '.join(map(nest.leaf_name, paths))}"
            )


def _spec_of(path: Path, shape: tuple[int, ...], specs: Specs, shares: Shares) -> Spec:
    stated = next((specs[path[:n]] for n in range(len(path), -1, -1) if path[:n] in specs), None)
    if stated is None:
        return (shares.axes,)
    name, mesh = nest.leaf_name(path), shares.mesh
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
