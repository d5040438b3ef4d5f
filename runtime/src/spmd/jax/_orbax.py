"""Checkpoints on disk, through Orbax.

The layout is a stored format: `<step>/state` is an Orbax pytree, and `<step>/data` is JSON that
holds the data's order. Orbax commits a step as a whole.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from spmd.checkpoints.background import Background, begin_together
from spmd.jax._folder import Folder
from spmd.loop.steps import DataOrder
from spmd.peers.group import Peers
from spmd.wording import name_some


class OrbaxStorage:
    def __init__(self, directory: str, keep: int | None, peers: Peers) -> None:
        self._folder, self._keep, self._peers = Folder(directory), keep, peers
        self.folder = self._folder.path
        self._writer: Background | None = None

    def latest_step(self) -> int | None:
        return self._folder.latest_step()

    def read_order(self, step: int) -> DataOrder | None:
        data = ocp.JsonCheckpointHandler().restore(self.folder / str(step) / "data")
        return dict(data["order"]) if data["order"] else None

    def read(self, step: int, like: Any) -> Any:
        path, like = self.folder / str(step) / "state", {"state": like}
        _require_same_leaves(like, ocp.PyTreeCheckpointHandler().metadata(path).tree, path)
        with ocp.PyTreeCheckpointer() as reader:
            how = jax.tree.map(_how_to_restore, like)
            restored = reader.restore(path, ocp.args.PyTreeRestore(like, restore_args=how))
        return jax.tree.map(_as_before, like, restored)["state"]

    def hold(self, state: Any) -> Any:
        # JAX's arrays cannot change, but containers and NumPy's arrays can.
        return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, state)

    def is_intact(self, held: Any) -> bool:
        return not any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(held))

    def start_writing(self, step: int, held: Any, order: DataOrder | None) -> None:
        self.finish_writing()
        begin_together(lambda: self._folder.begin(step), step, self._peers)
        items = ocp.args.Composite(
            # Orbax takes only containers, and a state may be a single array.
            state=ocp.args.PyTreeSave({"state": jax.tree.map(_to_store, held)}),
            data=ocp.args.JsonSave({"order": order}),
        )
        # Making the step's folder empties it, which must not happen once the program goes on.
        options = ocp.AsyncOptions(create_directories_asynchronously=False)
        orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)
        # `begin` has seen that `force` has nothing to remove but empty folders.
        orbax.save(self.folder / str(step), args=items, force=True)
        self._writer = Background(lambda: self._commit(orbax))

    def _commit(self, orbax: Any) -> None:
        orbax.close()
        if self._peers.leads:
            self._folder.finish(self._keep)

    def is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_running()

    def finish_writing(self) -> None:
        if self._writer is not None:
            error, self._writer = self._writer.wait(), None
            # Without a round: the other hosts may be waiting for this one in Orbax's barrier.
            if error is not None:
                raise error


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_on_the_mesh(leaf: Any) -> bool:
    """False for what each host has its own copy of: NumPy, numbers, a bare `jnp.zeros(())`."""
    sharding = getattr(leaf, "sharding", None)
    if sharding is None or not getattr(leaf, "committed", True):
        return False
    return jax.process_count() == 1 or not sharding.is_fully_addressable


def _to_store(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    plain = jax.random.key_data(leaf) if _is_key(leaf) else leaf
    return plain if _is_on_the_mesh(leaf) else np.array(plain)


def _stored_shape(leaf: Any) -> tuple[int, ...]:
    return tuple(np.shape(jax.eval_shape(jax.random.key_data, leaf) if _is_key(leaf) else leaf))


def _how_to_restore(leaf: Any) -> Any:
    if isinstance(leaf, str):
        return ocp.RestoreArgs(restore_type=str)
    dtype = None if _is_key(leaf) else getattr(leaf, "dtype", None)
    if _is_on_the_mesh(leaf):
        return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=leaf.sharding, dtype=dtype)
    return ocp.RestoreArgs(restore_type=np.ndarray, dtype=dtype)


def _as_before(like: Any, value: Any) -> Any:
    if isinstance(like, (np.generic, int, float, complex)):
        return np.asarray(value)[()] if isinstance(like, np.generic) else np.asarray(value).item()
    if not isinstance(like, (jax.Array, jax.ShapeDtypeStruct)):
        return value
    if not _is_on_the_mesh(like):
        # An array that was not tied to a device must stay so, or it cannot meet sharded ones.
        tied = like.sharding is not None and getattr(like, "committed", True)
        value = jax.device_put(value, like.sharding) if tied else jnp.asarray(value)
    dtype: Any = like.dtype
    return jax.random.wrap_key_data(value, dtype=dtype) if _is_key(like) else value


def _require_same_leaves(like: Any, stored: Any, path: Any) -> None:
    def by_name(tree: Any) -> dict[str, Any]:
        leaves = jax.tree_util.tree_leaves_with_path(tree)
        return {jax.tree_util.keystr(keys, simple=True, separator="."): x for keys, x in leaves}

    wanted = {name: list(_stored_shape(leaf)) for name, leaf in by_name(like).items()}
    found = {
        name: list(getattr(meta, "shape", None) or ()) for name, meta in by_name(stored).items()
    }
    differences = [
        f"{name} is {found.get(name, 'missing')} there and {wanted.get(name, 'missing')} here"
        for name in {**found, **wanted}
        if found.get(name) != wanted.get(name)
    ]
    if differences:
        raise ValueError(
            f"{path} holds another model: {name_some(differences, '; ')}. "
            "Restore into a state with the same leaves and shapes, or use another folder"
        )
