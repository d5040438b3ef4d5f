"""Looking into checkpoints, and starting from another run's."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch_xla
from torch import Tensor
from torch.optim import Optimizer

from spmd.checkpoints.borrowing import Ready, borrow
from spmd.checkpoints.folder import checkpoint_directory
from spmd.checkpoints.listing import CheckpointInfo, LeafInfo, checkpoints_in, named_directory
from spmd.checkpoints.matching import Match, Request, match, refuse_lossy, request_of
from spmd.loop.current import current_loop
from spmd.torch import _internals, _state
from spmd.torch._folder import Folder
from spmd.torch._start import joined
from spmd.torch._storage import compute_everything
from spmd.torch._tensors import TensorFiles

State = TypeVar("State")

# What PEFT adds to the names of the base model's own tensors.
_PEFT = re.compile(
    r"(?<![^.])(base_model\.model|base_layer|original_module|modules_to_save\.[^.]+)\."
)


def list_checkpoints(directory: str | os.PathLike[str] | None = None) -> list[CheckpointInfo]:
    """A folder's checkpoints, the oldest first. It needs no mesh and no other host.

    Args:
      directory: what the Checkpointer was given; by default the manifest's checkpointDir.
    """
    folder = Folder(checkpoint_directory(directory))
    return checkpoints_in(folder, lambda step: _describe(_state.leaves(folder.outline(step))))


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
    """Fill `state` from another run's checkpoint, in place but for plain values, and return it.

    Every host must call it, and reads only its own shards. The source is never written to. Call it
    when `Checkpointer.restore` has returned step 0, so that a restart keeps the run's own state.

    Args:
      source: what the other run's Checkpointer was given.
      state: a model, or a nest of them and more. Each of its leaves must be in the checkpoint, with
        the same shape, or in `fresh`. An optimizer counts as one leaf.
      step: a number or "best"; by default the latest that is finite.
      part: the dotted name of the part of the checkpoint that `state` stands for; by default all.
      fresh: the parts of `state` that stay as they are, by dotted name. `*` stands for any text.
      rename: for parts of `state`, the names that they have in the checkpoint, or in `part`.
      allow_cast: accept a dtype that changes a value.
    """
    folder, request = Folder(named_directory("source", source)), request_of(part, fresh, rename)

    def prepare(chosen: int) -> Ready:
        # First, because the other hosts' devices may need this one's, whatever it finds.
        compute_everything()
        return _prepare(folder, chosen, state, request, allow_cast)

    loaded: State = borrow(folder, step, request, joined().peers(), current_loop(), prepare)
    return loaded


@dataclass
class _SavedOptimizer:
    """A new optimizer has no state to match by name, so it is matched as a whole."""

    outline: dict[str, Any]


def _prepare(folder: Folder, step: int, state: Any, request: Request, allow_cast: bool) -> Ready:
    place, files = folder.place(step), TensorFiles(folder, step, _group())
    outline = folder.outline(step)
    opened = _state.map_leaves(
        lambda _, x: x if isinstance(x, Optimizer) else _state.plain(x), state
    )
    here, there = _state.leaves(opened), _state.leaves(_with_whole_optimizers(outline))
    if opened is state:  # It is one tensor, or one optimizer.
        here = {"": state}
    found = match(_describe(here), _describe(there), request, place, lambda n: _PEFT.sub("", n))
    fresh = {id(leaf): name for name, leaf in here.items() if name not in found.sources}
    _require_same_kinds(here, there, found, fresh, place)
    files.require_whole()

    # By the state's names: each leaf's outline, and the tensors to read into.
    saved, places = {}, {}
    for name, source in found.sources.items():
        saved[name], places[name] = _places_of(here[name], there[source], source, fresh, place)
        if not allow_cast:
            refuse_lossy(place, _state.lossy_casts({source: saved[name]}, places[name]))
    ties = list(_ties({name: here[name] for name in found.sources}))
    for _, twin in ties:
        if _internals.is_split(leaf := here[twin]):
            places[twin] = {found.sources[twin]: _internals.zeros_split_like(leaf, leaf.dtype)}

    def put_in_place() -> Any:
        compute_everything()
        for names in found.passes():
            files.read({k: x for name in names.values() for k, x in places[name].items()})
        loaded = {
            name: _state.filled({source: saved[name]}, places[name])[source]
            for name, source in found.sources.items()
        }
        for name, twin in ties:
            if not torch.equal(loaded[name], loaded[twin]):
                raise ValueError(
                    f"{name} and {twin} are tied here, but differ in {place}; untie them, as with "
                    "tie_word_embeddings=False"
                )
            loaded[twin] = loaded[name]
        values = loaded[""] if "" in loaded else _state.filled(opened, loaded)
        result = _state.load(state, values, allow_cast)
        torch_xla.sync()
        return result

    return Ready(found, put_in_place)


def _places_of(
    leaf: Any, saved: Any, source: str, fresh: Mapping[int, str], place: object
) -> tuple[Any, dict[str, Tensor]]:
    if isinstance(leaf, Tensor):
        is_split = _internals.is_split(leaf)
        return saved, {source: leaf if is_split else torch.empty(leaf.shape, dtype=leaf.dtype)}
    if not isinstance(leaf, Optimizer):
        return saved, {}
    # What the optimizer has learned of an old head says nothing of a new one.
    parameters = [parameter for group in leaf.param_groups for parameter in group["params"]]
    new = {index for index, parameter in enumerate(parameters) if id(parameter) in fresh}
    kept = {index: entry for index, entry in saved.outline["state"].items() if index not in new}
    outline = {**saved.outline, "state": kept}
    try:
        places = _state.optimizer_places(leaf, outline, source, place)
    except ValueError as error:
        raise ValueError(
            f"the {source} of {place} is for other groups of parameters; name the optimizer in "
            "fresh=, or leave it out of the state"
        ) from error
    return outline, {
        n: torch.empty_like(x, device="cpu") if x.is_meta else x for n, x in places.items()
    }


def _ties(leaves: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """A tensor's first name, with each later one. On the XLA device they may have trained apart."""
    first: dict[int, str] = {}
    for name, leaf in leaves.items():
        if isinstance(leaf, Tensor) and first.setdefault(id(leaf), name) != name:
            yield first[id(leaf)], name


def _require_same_kinds(
    here: dict[str, Any], there: dict[str, Any], found: Match, fresh: dict[int, str], place: object
) -> None:
    for name, source in found.sources.items():
        if _kind(here[name]) != _kind(there[source]):
            raise ValueError(
                f"{name} is {_kind(there[source])} in {place} and {_kind(here[name])} here; name "
                "it in fresh="
            )
        if isinstance(here[name], Tensor) and (twin := fresh.get(id(here[name]))):
            raise ValueError(
                f"{twin} is to stay fresh, but it is tied to {name}, which is to be loaded; name "
                "both in fresh=, or neither"
            )


def _kind(leaf: Any) -> str:
    if isinstance(leaf, (Optimizer, _SavedOptimizer)):
        return "an optimizer"
    return "a tensor" if isinstance(leaf, Tensor) else "a plain value"


def _with_whole_optimizers(outline: Any) -> Any:
    if type(outline) is dict:
        if {"state", "param_groups"} <= outline.keys():
            return _SavedOptimizer(outline)
        return {key: _with_whole_optimizers(child) for key, child in outline.items()}
    return list(map(_with_whole_optimizers, outline)) if type(outline) in (list, tuple) else outline


def _describe(leaves: dict[str, Any]) -> dict[str, LeafInfo]:
    def info(leaf: Any) -> LeafInfo:
        if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
            return LeafInfo(tuple(leaf.shape), str(leaf.dtype).removeprefix("torch."))
        return LeafInfo((), "optimizer" if _kind(leaf) == "an optimizer" else type(leaf).__name__)

    return {name: info(leaf) for name, leaf in leaves.items()}


@functools.cache
def _group() -> Any:
    """The script's own default group need not be on the CPU."""
    return dist.new_group(backend="gloo")
