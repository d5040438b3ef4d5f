"""Which rows each process's devices hold. It follows from the mesh alone, never from a rank."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spmd.wording import nearest_multiples


@dataclass(frozen=True, eq=False)
class MeshMap:
    """A mesh without its framework: the id and the process of the device at each position."""

    axis_names: tuple[str, ...]
    ids: NDArray[np.int64]
    processes: NDArray[np.int64]

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axis_names, self.ids.shape))

    def __str__(self) -> str:
        return " x ".join(f"{name}={size}" for name, size in self.sizes.items())

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.ids.astype("<i8").tobytes()).hexdigest()[:8]

    def named(self, what: str, axes: str | Sequence[str] | None) -> tuple[str, ...]:
        """One axis name, several or none, as a tuple of this mesh's axes."""
        names = (axes,) if isinstance(axes, str) else tuple(axes or ())
        if not set(names) <= set(self.axis_names) or len(set(names)) < len(names):
            raise ValueError(f"{what} is {axes!r}; name axes of the mesh {self}, each at most once")
        return names

    def parts(self, axes: Sequence[str]) -> int:
        return math.prod(self.sizes[name] for name in axes)

    def tile_of(
        self, device: int, shape: Sequence[int], spec: Sequence[Sequence[str]]
    ) -> tuple[slice, ...]:
        """The device's part of an array whose first dimensions are split evenly over these axes."""
        position = dict(zip(self.axis_names, np.argwhere(self.ids == device)[0].tolist()))
        tile = []
        for size, axes in zip(shape, spec):
            part, length = 0, size // self.parts(axes)
            for name in axes:
                part = part * self.sizes[name] + position[name]
            tile.append(slice(part * length, (part + 1) * length))
        return tuple(tile)


class Shares:
    """The batch, cut into one block for each position on the batch axes, and who holds which."""

    def __init__(self, mesh: MeshMap, batch_axes: str | Sequence[str] | None, process: int) -> None:
        self.mesh = mesh
        self.axes = (
            mesh.axis_names[:1] if batch_axes is None else mesh.named("batch_axes", batch_axes)
        )
        self.count = mesh.parts(self.axes)
        leading = [mesh.axis_names.index(name) for name in self.axes]
        moved = np.moveaxis(mesh.processes, leading, range(len(leading)))
        self._holders = moved.reshape(self.count, -1)
        self.held: list[int] = np.flatnonzero((self._holders == process).any(axis=1)).tolist()
        if not self.held:
            raise ValueError(f"process {process} has no device in the mesh {mesh}")
        self.shared: list[int] = [b for b in self.held if (self._holders[b] != process).any()]
        # Of the processes that hold a block, the first speaks for it.
        self.owned: list[int] = [b for b in self.held if self._holders[b].min() == process]

    def block_size(self, batch_size: int) -> int:
        if batch_size % self.count:
            raise ValueError(
                f"batch size {batch_size} does not split over the {self.count} positions of "
                f"{' x '.join(self.axes)}; use {nearest_multiples(batch_size, self.count)}"
            )
        return batch_size // self.count

    def data_shard(self) -> tuple[int, int, list[int]]:
        """This process's data shard: its index, how many there are, and its blocks.

        Processes that have a block in common must read the same stream, so they are one shard.
        """
        shards = self.data_shards()
        index = next(i for i, blocks in enumerate(shards) if self.held[0] in blocks)
        return index, len(shards), shards[index]

    def data_shards(self) -> list[list[int]]:
        return _equal_groups(_linked_blocks(self._holders))


def rows_of(blocks: Sequence[int], block_size: int) -> NDArray[np.int64]:
    return np.ravel(np.add.outer(np.array(blocks, np.int64) * block_size, np.arange(block_size)))


def _linked_blocks(holders: NDArray[np.int64]) -> list[list[int]]:
    """The smallest groups of blocks such that no process holds blocks of two groups."""
    group_of_block = np.arange(len(holders))
    while True:
        group_of_process = np.full(holders.max() + 1, len(holders))
        np.minimum.at(group_of_process, holders, group_of_block[:, np.newaxis])
        merged = group_of_process[holders].min(axis=1)
        if np.array_equal(merged, group_of_block):
            return [np.flatnonzero(merged == group).tolist() for group in np.unique(merged)]
        group_of_block = merged[merged]


def _equal_groups(groups: list[list[int]]) -> list[list[int]]:
    """Join groups until all are one size, since every data shard gives batches of one size."""
    total, largest = sum(map(len, groups)), max(map(len, groups))
    if total == largest * len(groups):
        return groups
    for size in range(largest, total):
        if total % size == 0:
            joined: list[list[int]] = [[] for _ in range(total // size)]
            for group in sorted(groups, key=len, reverse=True):
                min(joined, key=len).extend(group)
            if all(len(blocks) == size for blocks in joined):
                return sorted(sorted(blocks) for blocks in joined)
    return [list(range(total))]
