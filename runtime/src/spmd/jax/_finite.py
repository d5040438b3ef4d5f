"""How far each array of a JAX state is from finite."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spmd.checkpoints import finite
from spmd.checkpoints.finite import Block, Levels
from spmd.jax import _packing


class JaxSurveyor:
    def of_state(self, state: Any) -> Levels:
        blocks, on_devices = [], []
        for leaf in _packing.flatten(state)[0]:
            name, array = name_of(leaf), leaf.value
            if not has_floats(array):
                continue
            if not isinstance(array, jax.Array):
                blocks.append(Block(name, array.dtype.name, np.asarray(array)))
            elif is_on_an_accelerator(array):
                on_devices.append((name, _level(array)))
            else:
                shards = (shard for shard in array.addressable_shards if shard.replica_id == 0)
                blocks += [Block(name, array.dtype.name, np.asarray(s.data)) for s in shards]
        computed = ({name: int(level.addressable_data(0))} for name, level in on_devices)
        return finite.worst([finite.levels_of(blocks), *computed])

    def of_save(self, held: Any, packed: Any) -> Levels:
        return self.of_state(held)

    def sizes(self, state: Any) -> dict[str, int]:
        leaves = _packing.flatten(state)[0]
        return {name_of(leaf): leaf.value.size for leaf in leaves if has_floats(leaf.value)}


def name_of(leaf: _packing.Leaf) -> str:
    """The same whether a part is a dict or a class, as when a checkpoint is read."""
    return ".".join(leaf.texts) or "state"


def has_floats(value: Any) -> bool:
    """Python's own numbers are bookkeeping, and not weights."""
    if isinstance(value, float) or not isinstance(value, (jax.Array, np.ndarray, np.generic)):
        return False
    if isinstance(value, jax.Array) and (value.is_deleted() or not value.addressable_shards):
        return False
    return bool(value.size) and finite.is_examined(value.dtype.name)


def is_on_an_accelerator(array: Any) -> bool:
    device = array.addressable_shards[0].device
    return bool(device.platform != "cpu" and array.sharding.memory_kind == "device")


@jax.jit
def _level(array: Any) -> Any:
    """The array stays where it is, and one number comes to the host."""
    is_nan = jnp.isnan(array)
    throughout = is_nan.all() & (array.size > 1)
    return jnp.select(
        [throughout, is_nan.any(), jnp.isinf(array).any()],
        [finite.ALL_NAN, finite.NAN, finite.INFINITE],
        finite.FINITE,
    )
