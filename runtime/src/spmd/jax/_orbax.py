"""Checkpoints on disk, through Orbax.

The layout is a stored format: `<step>/state` is an Orbax pytree, and `<step>/data` is JSON that
holds the data's order and the table of values. A step is written in place and ends with a commit
file, because a bucket cannot rename a folder at once, and a mounted one looks like a disk.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from spmd.checkpoints.leaves import another_model, refuse_casts
from spmd.checkpoints.reading import DamageError, Read, causes
from spmd.checkpoints.retention import Retention
from spmd.checkpoints.writer import Team
from spmd.jax import _packing, _unpacking
from spmd.jax._folder import Folder
from spmd.jax._packing import FLAT, Leaf, Packed
from spmd.jax._unpacking import Pair
from spmd.loop.steps import DataOrder

# TensorStore's words for a file that is missing, cut short or garbled.
_DAMAGED = re.compile(
    r"(DATA_LOSS|OUT_OF_RANGE|NOT_FOUND): .*"
    r"|FAILED_PRECONDITION: .*(Invalid JSON|Truncated Zstd|ZSTD_decompress).*"
)


class OrbaxStorage:
    def __init__(self, directory: str, retention: Retention | None = None) -> None:
        self.folder = Folder(directory, retention)

    def read(self, step: int, like: Any, allow_cast: bool) -> Read:
        place = self.folder.place(step)
        leaves, structure = _packing.flatten(like)
        if not self.folder.looks_ours(step):
            raise another_model(place, ["no Checkpointer saved it"])
        # Unlike a Checkpointer of Orbax's, a handler does not wait for the other hosts.
        handler = ocp.PyTreeCheckpointHandler()
        with _finding_damage():
            record = json.loads((place / "data/metadata").read_bytes())
            # Orbax asks whether these exist, and takes any error for a no.
            (place / "state/_METADATA").read_bytes()
            if "manifest.ocdbt" in self.folder.names(place / "state"):
                (place / "state/manifest.ocdbt").read_bytes()
            tree = handler.metadata(place / "state").tree
        stored = _by_name(tree)
        table = {name: _packing.from_table(x) for name, x in record.get("values", {}).items()}
        likes = _named_as_in(tree, leaves, place)
        pairs = _unpacking.pair_up(likes, {**stored, **table}, place)
        if not allow_cast:
            in_shards = [pair for pair in pairs.values() if pair.is_read_in_shards]
            refuse_casts(place, _unpacking.lossy_casts(in_shards))
        how = jax.tree.unflatten(
            jax.tree.structure(tree),
            [_how_to_read(pairs[name]) for name, leaf in stored.items() if leaf is not None],
        )
        with _finding_damage():
            values = handler.restore(place / "state", args=ocp.args.PyTreeRestore(restore_args=how))
        found = {**_by_name(values), **table}
        read = [pairs[name]._replace(stored=found.get(name)) for name in likes]
        if not allow_cast:
            refuse_casts(place, _unpacking.lossy_casts(read))
        order = dict(record["order"]) if record["order"] else None
        return Read(order, lambda: structure.unflatten(map(_unpacking.as_before, read)))

    def hold(self, state: Any) -> Any:
        # JAX's arrays cannot change, but containers and NumPy's arrays can.
        try:
            return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, state)
        except (TypeError, ValueError):
            _packing.flatten(state)  # It raises with the name of the part.
            raise

    def is_intact(self, held: Any) -> bool:
        return not any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(held))

    def pack(self, held: Any) -> Packed:
        return _packing.pack(held)

    def fingerprints(self, packed: Packed) -> dict[str, str]:
        return _packing.fingerprints(packed)

    def start_writing(
        self, step: int, packed: Packed, order: DataOrder | None, team: Team
    ) -> Callable[[], None]:
        record = {"order": order, **({"values": packed.values} if packed.values else {})}
        options = ocp.AsyncOptions(
            # Making the step's folder empties it, which must not happen once the program goes on.
            create_directories_asynchronously=False,
            # Orbax's own barrier would keep the others waiting for a host whose write has failed.
            barrier_sync_fn=lambda *, key, timeout_ms: team.meet(),
            post_finalization_callback=team.before_commit,
        )
        in_place = ocp.path.atomicity.CommitFileTemporaryPath
        parts = ocp.CompositeOptions(temporary_path_class=in_place, async_options=options)
        orbax = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(composite_options=parts),
            async_options=options,
            temporary_path_class=in_place,
        )
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(packed.tree), data=ocp.args.JsonSave(record)
        )
        # `begin` has seen that `force` has nothing to remove but empty folders.
        orbax.save(self.folder.place(step), args=items, force=True)
        return orbax.close  # type: ignore[no-any-return]


def _by_name(tree: Any) -> dict[str, Any]:
    if FLAT in tree:
        return {leaf.texts[1]: leaf.value for leaf in _packing.flatten(tree)[0]}
    return {".".join(leaf.texts): leaf.value for leaf in _packing.flatten(tree)[0]}


def _named_as_in(tree: Any, leaves: list[Leaf], place: object) -> dict[str, Leaf]:
    names = [leaf.quoted if FLAT in tree else leaf.dotted for leaf in leaves]
    if twice := _packing.repeated(names):
        shown = " and ".join(leaf.shown for leaf in leaves if leaf.dotted == twice[0])
        raise another_model(place, [f"it has at most one value for {shown}"])
    return dict(zip(names, leaves))


def _how_to_read(pair: Pair) -> Any:
    if pair.stored_dtype is None:
        return ocp.RestoreArgs(restore_type=str)
    if not pair.is_read_in_shards:
        return ocp.RestoreArgs(restore_type=np.ndarray)
    sharding, dtype = pair.like.sharding, pair.wanted_dtype
    return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding, dtype=dtype)


@contextmanager
def _finding_damage() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for cause in causes(error):
            if isinstance(cause, (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError)):
                raise DamageError(f"a file is missing or cut short: {cause}") from error
            if isinstance(cause, ValueError) and (found := _DAMAGED.match(str(cause))):
                raise DamageError(found[0].partition(" [")[0]) from error
        raise
