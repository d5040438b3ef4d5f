"""Sharded tensors on their way between stages. A host handles only its own devices' shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch_xla.distributed.spmd as xs

from spmd.checkpoints.snapshots.image import bounds_of
from spmd.islands.cargo import Array
from spmd.islands.parcels import Parcel
from spmd.islands.parts import Index
from spmd.rows.placing import Spec
from spmd.rows.tensors import as_array, dtype_named
from spmd.torch import _internals
from spmd.torch._data import MeshBackend
from spmd.torch._means import unwrapped


class Item(NamedTuple):
    """A tensor that crosses, or None in its place."""

    tensor: Any
    spec: Spec = ()
    # Its receiver owes its sender a gradient.
    needs_gradient: bool = False


class Crossing:
    """Both sides must have the same mesh. A parcel says all else that its receiver needs."""

    def __init__(self, mesh: xs.Mesh) -> None:
        self.backend = MeshBackend(mesh)

    def marked(self, tensor: Any, spec: Spec) -> torch.Tensor:
        """A copy with no history, which will be split in this way once it is computed."""
        return _internals.sharded(unwrapped(tensor), self.backend.op_sharding(tensor.dim(), spec))

    def item(self, tensor: Any, spec: Spec) -> Item:
        if tensor is None:
            return Item(None)
        return Item(self.marked(tensor, spec), spec, tensor.requires_grad)

    def pack(self, items: Sequence[Item]) -> Parcel:
        """Their tensors must have been computed. A tile that several devices hold goes once."""
        present = {str(i): one.tensor for i, one in enumerate(items) if one.tensor is not None}
        copies = _internals.copy_to_host(present)
        head: list[Any] = []
        buffers: list[Array] = []
        for i, (tensor, spec, needs_gradient) in enumerate(items):
            if tensor is None:
                head.append(None)
                continue
            held, wanted = _tiles_in(copies[str(i)]), sorted(set(self._tiles(tensor.shape, spec)))
            if sorted(held) != wanted:
                raise RuntimeError(
                    f"a tensor of shape {list(tensor.shape)} must be split as {spec} between "
                    f"stages, but the compiler gave this host {sorted(held)}; pass Pipeline "
                    "the specs by which the module splits it"
                )
            buffers += [held[tile] for tile in wanted]
            head.append([buffers[-1].dtype.name, list(tensor.shape), spec, needs_gradient])
        return Parcel(head, buffers)

    def unpack(self, parcel: Parcel) -> list[Item]:
        buffers, items = iter(parcel.buffers), []
        for entry in parcel.head:
            if entry is None:
                items.append(Item(None))
                continue
            dtype, shape, spec = dtype_named(entry[0]), tuple(entry[1]), tuple(map(tuple, entry[2]))
            of_device = self._tiles(shape, spec)
            arrays = {
                tile: np.ndarray([stop - start for start, stop in tile], dtype, next(buffers))
                for tile in sorted(set(of_device))
            }
            _, assemble = self.backend.sharding("", shape, spec)
            items.append(Item(assemble([arrays[tile] for tile in of_device]), spec, entry[3]))
        return items

    def own_tiles(self, tensors: Sequence[torch.Tensor]) -> list[Array]:
        """Of tensors that have been computed, in an order that opposite numbers share."""
        copies = _internals.copy_to_host({str(i): one for i, one in enumerate(tensors)})
        return [held[tile] for held in map(_tiles_in, copies.values()) for tile in sorted(held)]

    def _tiles(self, shape: Sequence[int], spec: Spec) -> list[Index]:
        """Each local device's."""
        whole = (*spec, *[()] * (len(shape) - len(spec)))
        mesh, devices = self.backend.mesh, _internals.local_device_ids()
        return [bounds_of(mesh.tile_of(device, shape, whole), shape) for device in devices]


def _tiles_in(copy: Any) -> dict[Index, Array]:
    if torch.is_tensor(copy):
        return {bounds_of(..., copy.shape): as_array(copy.contiguous())}
    shape = copy.global_shape
    return {bounds_of(one.indices, shape): as_array(one.data.contiguous()) for one in copy.shards}
