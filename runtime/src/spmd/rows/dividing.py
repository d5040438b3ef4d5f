"""How a job's batch is divided among its islands, and at each size that it may run on. No I/O.

A *part* is the run of a global batch's rows that one island gets. It depends on the manifest alone,
and never on which islands are live. Without islands it is the whole batch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.islands.membership import Membership
from spmd.rows.shares import Shares
from spmd.wording import count, nearest_multiples

_PADS = "Each batch is then padded with rows whose mask is false, so weigh the loss by the mask"


class Extent(NamedTuple):
    """What the job has beyond this attempt's mesh."""

    membership: Membership
    # The manifest's mesh, in which the axis that takes the remaining devices has a size below 1.
    axes: Mapping[str, int]
    processes: int

    @staticmethod
    def of(environ: Mapping[str, str], axes: Mapping[str, int]) -> Extent:
        return Extent(Membership.of(environ), axes, int(environ.get("SPMD_NUM_PROCESSES") or 1))


class Part(NamedTuple):
    batch_size: int  # The whole job's.
    first: int
    rows: int  # Those that are not always padding.
    block_size: int

    def in_batch(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where these rows of the mesh's arrays are in the global batch. Padding is beyond it."""
        return rows + np.where(rows < self.rows, self.first, self.batch_size)


class DataShards(NamedTuple):
    own: int  # This host's, among the whole job's.
    total: int
    first: int  # The index of this mesh's first.
    blocks: list[list[int]]  # Of each of this mesh's.
    is_shared: bool  # Another host reads this one too.

    @property
    def own_blocks(self) -> list[int]:
        return self.blocks[self.own - self.first]


class Division:
    def __init__(self, shares: Shares, extent: Extent) -> None:
        self.shares = shares
        self.island, self.islands, self._slices, sizes = extent.membership
        self.is_elastic = self.islands == 1 and len(sizes) > 1
        # The sizes at which the batch axes have other numbers of positions, and this one.
        self._sizes: tuple[int, ...] = (self._slices,)
        if self.is_elastic and _follows_the_size(shares, extent):
            self._sizes = sizes

    @property
    def may_pad(self) -> bool:
        """Elsewhere a batch that does not split is a mistake, which another batch size mends."""
        return self.is_elastic or self.islands > 1

    def block_size(self, batch_size: int) -> int:
        if not self.may_pad:
            return self.shares.block_size(batch_size)
        return -(-batch_size // (self.islands * self.shares.count))

    def part(self, batch_size: int) -> Part:
        first, stop = (-(-i * batch_size // self.islands) for i in (self.island, self.island + 1))
        return Part(batch_size, first, stop - first, self.block_size(batch_size))

    def whole(self, batch_size: int) -> Part:
        return Part(batch_size, 0, batch_size, -(-batch_size // self.shares.count))

    def padding_notice(self, batch_size: int, *, is_masked: bool) -> str:
        """Empty if the batch splits at every size. Raises if it may not be padded."""
        positions = {size: self.shares.count * size // self._slices for size in self._sizes}
        unfit = {s: n for s, n in positions.items() if batch_size % (n * self.islands)}
        if not unfit or not self.may_pad:
            return ""
        axes = " x ".join(self.shares.axes)
        if self.is_elastic:
            each = (f"{number} on {count(size, 'slice')}" for size, number in unfit.items())
            where = f"the positions of {axes} at every size of this job ({', '.join(each)})"
        else:
            where = f"{self.islands} islands with {count(self.shares.count, 'position')} of {axes}"
        fitting = nearest_multiples(batch_size, math.lcm(*positions.values()) * self.islands)
        problem = f"batch size {batch_size} does not split over {where}"
        if not is_masked:
            raise ValueError(
                f"{problem}; use {fitting}, or remainder='pad' and weigh the loss by the mask"
            )
        return f"{problem}. {_PADS}. A batch size of {fitting} needs no padding"

    def data_shards(self) -> DataShards:
        """A stream cannot be divided anew, so an elastic job has only as many as fit every size."""
        own, finest = self.shares.data_shard()[0], self.shares.data_shards()
        joined = self._slices // math.gcd(*self._sizes)
        if len(finest) % joined:
            joined = len(finest)
        groups = [
            sorted(block for blocks in finest[i : i + joined] for block in blocks)
            for i in range(0, len(finest), joined)
        ]
        first, total = self.island * len(groups), self.islands * len(groups)
        is_shared = joined > 1 or bool(self.shares.shared)
        return DataShards(first + own // joined, total, first, groups, is_shared)


def _follows_the_size(shares: Shares, extent: Extent) -> bool:
    """Of a mesh that the script has shaped, the batch axes are taken to, unless they cannot."""
    mesh, membership = shares.mesh, extent.membership
    if len(np.unique(mesh.processes)) < extent.processes:
        return False
    if any(shares.count * size % membership.mesh_slices for size in membership.sizes):
        return False
    stated = {name: size for name, size in extent.axes.items() if size > 0}
    is_manifests = tuple(extent.axes) == mesh.axis_names and stated.items() <= mesh.sizes.items()
    return not (is_manifests and set(shares.axes) <= set(stated))
