"""Which rows of each batch a `Loader` will read in each process."""

from collections.abc import Sequence

import numpy as np

from spmd.islands.membership import Membership
from spmd.rows.dividing import Division, Extent
from spmd.rows.shares import MeshMap, Shares
from spmdjob.api.shape import Shape
from spmdjob.errors import Invalid


class Reading:
    """At the job's full size. A job without islands is one island here.

    Islands that are the stages of a pipeline do not share a batch out: each reads all of it.
    """

    def __init__(
        self,
        shape: Shape,
        mesh: MeshMap,
        batch_size: int,
        batch_axes: Sequence[str] | None,
        *,
        islands_share: bool = True,
    ) -> None:
        if batch_size < 1:
            raise Invalid(f"the batch size is {batch_size}; use a positive whole number")
        try:
            mesh.named("the list of batch axes", batch_axes)
            shares = Shares(mesh, batch_axes, process=0)
            divisions = [Division(shares, extent) for extent in _extents(shape, islands_share)]
            self.rows_per_device = divisions[0].block_size(batch_size)
        except ValueError as error:
            raise Invalid(str(error)) from error
        self.batch_size, self.axes = batch_size, shares.axes
        # With padding.
        self.rows_per_mesh = self.rows_per_device * shares.count
        self.padding = divisions[0].padding_notice(batch_size, is_masked=True)
        parts = (division.part(batch_size) for division in divisions)
        self.parts = [range(part.first, part.first + part.rows) for part in parts]

        # `Shares` looks at the whole mesh for each process. This does so once for all of them.
        leading = [mesh.axis_names.index(name) for name in shares.axes]
        by_block = np.moveaxis(mesh.processes, leading, range(len(leading)))
        blocks = np.argsort(by_block, axis=None) // (by_block.size // shares.count)
        self._blocks = np.sort(blocks.reshape(mesh.processes.max() + 1, -1))
        read = self._blocks[np.diff(self._blocks, prepend=-1) != 0]
        size = self.rows_per_device
        # Over all processes. More than the batch size when some need the same rows.
        self.rows_read = sum(int(np.clip(len(p) - read * size, 0, size).sum()) for p in self.parts)

    def rows(self, process: int) -> list[range]:
        """`process` counts over all islands. Padding is left out."""
        island, own = divmod(process, len(self._blocks))
        size = self.rows_per_device
        runs: list[range] = []
        for block in sorted(set(self._blocks[own].tolist())):
            joins = runs and runs[-1].stop == block * size
            runs.append(range(runs.pop().start if joins else block * size, (block + 1) * size))
        return [rows for run in runs if (rows := self.parts[island][run.start : run.stop])]


def _extents(shape: Shape, islands_share: bool) -> list[Extent]:
    islands, axes = shape.slices // shape.mesh_slices, {axis.name: axis.size for axis in shape.mesh}
    each = (Membership(i, islands, shape.mesh_slices, shape.sizes) for i in range(islands))
    if not islands_share:
        each = (Membership(0, 1, 1, (1,)) for _ in range(islands))
    return [Extent(membership, axes, shape.mesh_processes) for membership in each]
