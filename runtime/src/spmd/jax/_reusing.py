"""Looking into checkpoints, and starting from another run's. Orbax is imported when needed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax

from spmd.checkpoints.borrowing import Ready, borrow
from spmd.checkpoints.folder import StepFolder, checkpoint_directory
from spmd.checkpoints.listing import (
    CheckpointInfo,
    checkpoints_in,
    choose_step,
    named_directory,
    naming_damage,
)
from spmd.checkpoints.matching import Request, match, names_in, refuse_lossy, request_of
from spmd.jax._internals import peers_of
from spmd.loop.current import current_loop

State = TypeVar("State")


def list_checkpoints(directory: str | os.PathLike[str] | None = None) -> list[CheckpointInfo]:
    """A folder's checkpoints, the oldest first. It needs no mesh and no other host.

    Args:
      directory: what the Checkpointer was given; by default the manifest's checkpointDir.
    """
    from spmd.jax._stored import Stored

    folder = open_folder(checkpoint_directory(directory))
    return checkpoints_in(folder, lambda step: Stored(folder.place(step)).describe())


def read_checkpoint(
    directory: str | os.PathLike[str] | None = None,
    *,
    step: int | str | None = None,
    part: str | None = None,
) -> Any:
    """A checkpoint as nested dicts of whole NumPy arrays. It needs no mesh and no other host.

    Args:
      directory: what the Checkpointer was given; by default the manifest's checkpointDir.
      step: a number or "best"; by default the latest that is finite.
      part: a dotted name, such as "params" or "params.head", to read that part alone.
    """
    from spmd.jax._stored import Stored

    folder, part = open_folder(checkpoint_directory(directory)), request_of(part, (), None).part
    step = choose_step(folder, step)
    with naming_damage(folder, step):
        stored = Stored(folder.place(step))
        values = stored.read_whole([*names_in(part, stored.leaves, folder.place(step)).values()])
    return _nested({_keys_below(part, stored.keys[name]): x for name, x in values.items()})


def load_from(
    source: str | os.PathLike[str],
    state: State,
    *,
    step: int | str | None = None,
    part: str | None = None,
    fresh: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    allow_cast: bool = False,
) -> State:
    """`state` with the values of another run's checkpoint, and laid out as it was.

    Every host must call it, and reads only its own shards. The source is never written to. Call it
    when `Checkpointer.restore` has returned step 0, so that a restart keeps the run's own state.

    Args:
      source: what the other run's Checkpointer was given.
      state: each of its leaves must be in the checkpoint, with the same shape, or in `fresh`.
      step: a number or "best"; by default the latest that is finite.
      part: the dotted name of the part of the checkpoint that `state` stands for; by default all.
      fresh: the parts of `state` that stay as they are, by dotted name. `*` stands for any text.
      rename: for parts of `state`, the names that they have in the checkpoint, or in `part`.
      allow_cast: accept a dtype that changes a value.
    """
    folder, request = (
        open_folder(named_directory("source", source)),
        request_of(part, fresh, rename),
    )

    def prepare(chosen: int) -> Ready:
        return _prepare(folder.place(chosen), state, request, allow_cast)

    peers = peers_of(range(jax.process_count()))
    loaded: State = borrow(folder, step, request, peers, current_loop(), prepare)
    return loaded


def open_folder(directory: str) -> StepFolder:
    from spmd.jax._folder import Folder

    return Folder(directory, None)


def _prepare(place: Any, state: Any, request: Request, allow_cast: bool) -> Ready:
    from spmd.jax import _packing, _unpacking
    from spmd.jax._orbax import _how_to_read
    from spmd.jax._stored import Stored, dotted_names, info_of

    leaves, structure = _packing.flatten(state)
    names = dotted_names([tuple(leaf.texts) for leaf in leaves])
    if twice := _packing.repeated(names):
        raise ValueError(f"two parts of the state are both called {twice[0]}; rename one")
    likes, stored = {name: leaf.value for name, leaf in zip(names, leaves)}, Stored(place)
    found = match({n: info_of(x) for n, x in likes.items()}, stored.describe(), request, place)
    pairs = {n: _unpacking.Pair(n, likes[n], stored.leaves[s]) for n, s in found.sources.items()}

    def check_casts(chosen: Iterable[_unpacking.Pair]) -> None:
        if not allow_cast:
            refuse_lossy(place, _unpacking.lossy_casts(list(chosen)))

    check_casts(pair for pair in pairs.values() if pair.is_read_in_shards)
    for names_by_source in found.passes():
        how = {source: _how_to_read(pairs[name]) for source, name in names_by_source.items()}
        for source, value in stored.read(how).items():
            pairs[names_by_source[source]] = pairs[names_by_source[source]]._replace(stored=value)
    check_casts(pairs.values())

    def put_in_place() -> Any:
        loaded = {name: _unpacking.as_before(pair) for name, pair in pairs.items()}
        return structure.unflatten((likes | loaded).values())

    return Ready(found, put_in_place)


def _keys_below(part: str, keys: tuple[Any, ...]) -> tuple[Any, ...]:
    """A key may have dots of its own."""
    depth = 0
    while depth < len(keys) and len(".".join(map(str, keys[:depth]))) < len(part):
        depth += 1
    return keys[depth:]


def _nested(by_keys: dict[tuple[Any, ...], Any]) -> Any:
    if () in by_keys:
        return by_keys[()]
    children: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for keys, value in by_keys.items():
        children.setdefault(keys[0], {})[keys[1:]] = value
    is_a_list = children and set(children) == set(range(len(children)))
    nested = {key: _nested(inner) for key, inner in children.items()}
    return [nested[index] for index in range(len(nested))] if is_a_list else nested
