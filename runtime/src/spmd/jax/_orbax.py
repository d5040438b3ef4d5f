"""Checkpoints on disk, through Orbax.

The layout is a stored format: `<step>/state` is an Orbax pytree, and `<step>/data` is JSON that
holds the data's order. Orbax writes a step under a temporary name and commits it as a whole.
"""

from __future__ import annotations

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.experimental import multihost_utils

from spmd.checkpoints.notice import Notice, SignalNotice
from spmd.gang import Gang
from spmd.jax._internals import has_preemption_service
from spmd.steps import DataOrder
from spmd.wording import name_some


class OrbaxStorage:
    def __init__(self, directory: str, keep: int | None, gang: Gang) -> None:
        self.folder = _open(directory)
        self._keep, self._gang = keep, gang
        self._writer: Any = None

    def latest_step(self) -> int | None:
        steps = ocp.step.standard_name_format().find_all(self.folder)
        return max((int(found.step) for found in steps), default=None)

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
        # Not made sooner: it clears unfinished saves, which a mere reader must leave to their job.
        self._writer = self._writer or _Writer(
            self.folder,
            options=ocp.CheckpointManagerOptions(
                max_to_keep=self._keep, cleanup_tmp_directories=True
            ),
        )
        items = ocp.args.Composite(
            # Orbax takes only containers, and a state may be a single array.
            state=ocp.args.PyTreeSave({"state": jax.tree.map(_to_store, held)}),
            data=ocp.args.JsonSave({"order": order}),
        )
        self._writer.save(step, args=items, force=True)

    def is_writing(self) -> bool:
        return self._writer is not None and bool(self._writer.is_saving_in_progress())

    def finish_writing(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def watch_for_sigterm(self) -> Notice:
        return _PreemptionNotice() if has_preemption_service() else SignalNotice(self._gang)


class _Writer(ocp.CheckpointManager):  # type: ignore[misc]
    def reached_preemption(self, step: int) -> bool:
        """JAX's service takes one sequence of numbers, and `_PreemptionNotice` supplies it."""
        return False


class _PreemptionNotice:
    """JAX's own service, which sends no message until there has been a SIGTERM.

    It names one call, once per process, so the count and the answer outlive any Checkpointer.
    """

    _calls = itertools.count()
    _came = False

    def has_come(self) -> bool:
        if multihost_utils.reached_preemption_sync_point(next(self._calls)):
            _PreemptionNotice._came = True
        return self._came

    def close(self) -> None:
        """The service keeps its signal handler until the process ends."""


def _open(directory: str) -> Any:
    try:
        return epath.Path(directory.removeprefix("file://"))
    except KeyError:
        raise ValueError(
            f"Orbax cannot open {directory}; use a folder, or a URL like gs://bucket/run"
        ) from None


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
