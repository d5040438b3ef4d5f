"""How far each tensor and array of a PyTorch state is from finite."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from spmd.checkpoints import finite
from spmd.checkpoints.finite import Block, Levels
from spmd.torch import _internals, _state
from spmd.torch._snapshots import batches, name_of_dtype, own_blocks


class TorchSurveyor:
    def of_state(self, state: Any) -> Levels:
        leaves = _state.leaves(_state.plain(state))
        tensors = {name: leaf for name, leaf in leaves.items() if _has_floats(leaf)}
        _internals.compute([tensor for tensor in tensors.values() if tensor.device.type == "xla"])
        in_tensors = (_levels(_internals.copy_to_host(batch)) for batch in batches(tensors))
        return finite.worst([_in_arrays(leaves), *in_tensors])

    def of_save(self, held: Any, packed: Any) -> Levels:
        return finite.worst([_in_arrays(_state.leaves(held.values)), _levels(packed.shards)])

    def sizes(self, state: Any) -> dict[str, int]:
        leaves = _state.leaves(_state.plain(state))
        arrays = _in_arrays(leaves)
        return {n: math.prod(x.shape) for n, x in leaves.items() if n in arrays or _has_floats(x)}


def _has_floats(leaf: Any) -> bool:
    if not isinstance(leaf, torch.Tensor) or torch.nn.parameter.is_lazy(leaf):
        return False
    is_plain = leaf.layout == torch.strided and not (leaf.is_meta or leaf.is_nested)
    return is_plain and finite.is_examined(name_of_dtype(leaf.dtype))


def _in_arrays(leaves: Mapping[str, Any]) -> Levels:
    arrays = ((name, leaf) for name, leaf in leaves.items() if type(leaf) is np.ndarray)
    return finite.levels_of(Block(name, array.dtype.name, array) for name, array in arrays)


def _levels(copies: Mapping[str, Any]) -> Levels:
    def blocks() -> Iterator[Block]:
        for name, copy in copies.items():
            _, dtype, own = own_blocks(copy)
            yield from (Block(name, name_of_dtype(dtype), data) for data in own.values())

    return finite.levels_of(blocks())
