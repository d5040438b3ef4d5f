"""Which rows of each batch a `Loader` will read in each process."""

from collections.abc import Sequence

import numpy as np

from spmd.rows.shares import MeshMap, Shares
from spmdjob.errors import Invalid
from spmdjob.planning.layout import distinct


class Reading:
    def __init__(self, mesh: MeshMap, batch_size: int, batch_axes: Sequence[str] | None) -> None:
        if batch_size < 1:
            raise Invalid(f"the batch size is {batch_size}; use a positive whole number")
        try:
            mesh.named("the list of batch axes", batch_axes)
            shares = Shares(mesh, batch_axes, process=0)
            self.rows_per_device = shares.block_size(batch_size)
        except ValueError as error:
            raise Invalid(str(error)) from error
        self.batch_size, self.axes = batch_size, shares.axes

        # `Shares` looks at the whole mesh for each process. This does so once for all of them.
        leading = [mesh.axis_names.index(name) for name in shares.axes]
        by_block = np.moveaxis(mesh.processes, leading, range(len(leading)))
        blocks = np.argsort(by_block, axis=None) // (by_block.size // shares.count)
        self._blocks = blocks.reshape(mesh.processes.max() + 1, -1)
        # Over all processes. More than the batch size when some need the same rows.
        self.rows_read = int(distinct(self._blocks).sum()) * self.rows_per_device

    def rows(self, process: int) -> list[range]:
        size = self.rows_per_device
        runs: list[range] = []
        for block in sorted(set(self._blocks[process].tolist())):
            joins = runs and runs[-1].stop == block * size
            runs.append(range(runs.pop().start if joins else block * size, (block + 1) * size))
        return runs
