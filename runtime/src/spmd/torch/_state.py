"""Between a user's state, whose models and optimizers change in place, and plain nested values."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from spmd.checkpoints.leaves import another_model, cannot_hold
from spmd.torch import _internals

# FSDPv2 and torch.compile put these in a parameter's name.
WRAPPERS = ("_orig_module", "_orig_mod")


def map_leaves(change: Callable[[str, Any], Any], value: Any, name: str = "") -> Any:
    """`change` gets each leaf and its dotted name. A scheduler's Counter is a leaf."""

    def inner(key: object, child: Any) -> Any:
        return map_leaves(change, child, f"{name}.{key}" if name else str(key))

    if isinstance(value, Mapping) and not isinstance(value, Counter):
        return {key: inner(key, child) for key, child in value.items()}
    if isinstance(value, (list, tuple)):
        children = [inner(index, child) for index, child in enumerate(value)]
        return children if isinstance(value, list) else tuple(children)
    return change(name or "state", value)


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}

    def note(name: str, leaf: Any) -> None:
        if name in found:
            raise ValueError(f"two parts of the state are both called {name}; rename one")
        found[name] = leaf

    map_leaves(note, value, name)
    return found


def tensors(value: Any, name: str = "") -> dict[str, Tensor]:
    return {name: leaf for name, leaf in leaves(value, name).items() if isinstance(leaf, Tensor)}


def plain(state: Any) -> Any:
    """Each model and the like as its state dict. Tensors are the live ones; the rest are copies."""

    def opened(name: str, leaf: Any) -> Any:
        if isinstance(leaf, nn.Module):
            return plain({_unwrapped(k): v for k, v in leaf.state_dict(keep_vars=True).items()})
        if hasattr(leaf, "state_dict"):
            return plain(leaf.state_dict())
        if isinstance(leaf, np.generic):
            return leaf.item()
        try:
            return leaf if isinstance(leaf, Tensor) else copy.deepcopy(leaf)
        except TypeError:  # A lock, a file or a generator, which `encode` will refuse by name.
            return leaf

    return map_leaves(opened, state)


def outline(values: Any) -> Any:
    """Plain values, with only the shape and dtype of each tensor."""

    def hollow(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.layout != torch.strided or leaf.is_quantized or leaf.is_nested or leaf.is_meta:
            raise cannot_hold(name, "a sparse, quantized, nested or meta tensor", "use a plain one")
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")

    return map_leaves(hollow, values)


def filled(saved: Any, by_name: Mapping[str, Tensor]) -> Any:
    return map_leaves(lambda name, leaf: by_name.get(name, leaf), saved)


def places_to_load(state: Any, saved: Any, source: object) -> dict[str, Tensor]:
    """For each tensor in the outline `saved`: a sharded one to read into, or one on the CPU."""
    wanted = tensors(saved)
    live = tensors(plain(state))

    def expect(name: str, part: Any, saved_part: Any) -> None:
        if isinstance(part, Optimizer):
            # It makes its state at its first step, so a new one has nothing to read into.
            for stale in tensors(plain(part), name):
                del live[stale]
            live.update(optimizer_places(part, saved_part, name, source))

    _pair(expect, state, saved, source)
    differences = [
        f"{name} is {_shape(wanted.get(name))} there and {_shape(live.get(name))} here"
        for name in {**wanted, **live}
        if _shape(wanted.get(name)) != _shape(live.get(name))
    ]
    if differences:
        raise another_model(source, differences)
    return {
        name: tensor
        if _internals.is_split(tensor)
        else torch.empty(tensor.shape, dtype=tensor.dtype)
        for name, tensor in live.items()
    }


def lossy_casts(saved: Any, places: Mapping[str, Tensor]) -> Iterator[tuple[str, object, object]]:
    for name, hollow in tensors(saved).items():
        if not _keeps_every_value(hollow.dtype, places[name].dtype):
            yield name, hollow.dtype, places[name].dtype


def _keeps_every_value(old: torch.dtype, new: torch.dtype) -> bool:
    if old in (new, torch.bool) or not torch.can_cast(old, new):
        return old in (new, torch.bool)
    if old.is_floating_point or old.is_complex:
        before, after = torch.finfo(old), torch.finfo(new)
        return bool(after.eps <= before.eps and after.max >= before.max)
    whole = torch.iinfo(old)
    if new.is_floating_point or new.is_complex:
        return bool(whole.max <= 2 / torch.finfo(new).eps)
    return bool(torch.iinfo(new).min <= whole.min and torch.iinfo(new).max >= whole.max)


def load(state: Any, values: Any, allow_cast: bool) -> Any:
    """Put plain values into the state's models and tensors. Other leaves are replaced."""

    def put(name: str, part: Any, value: Any) -> Any:
        if value is part:  # It is to stay as it is, or is a sharded tensor that was read in place.
            return part
        if isinstance(part, nn.Module):
            live = part.state_dict(keep_vars=True)
            named = {key: value[_unwrapped(key)] for key in live}
            # Sharded tensors have been read in place.
            part.load_state_dict({k: v for k, v in named.items() if v is not live[k]}, strict=False)
        elif hasattr(part, "load_state_dict"):
            part.load_state_dict(value)
            if isinstance(part, Optimizer):
                _undo_casts(part, value, allow_cast)
        elif not isinstance(part, Tensor):
            return value
        else:
            with torch.no_grad():
                part.copy_(value)
        return part

    return _pair(put, state, values, "the checkpoint")


def _undo_casts(optimizer: Optimizer, saved: Any, allow_cast: bool) -> None:
    """`load_state_dict` gives each tensor its parameter's dtype, even a count or a master copy."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, entries in saved["state"].items():
        live = optimizer.state[parameters[index]]
        for key, value in entries.items():
            if not isinstance(value, Tensor) or live[key].dtype == value.dtype:
                continue
            is_fine = allow_cast or _keeps_every_value(value.dtype, live[key].dtype)
            if not (is_fine and value.is_floating_point()):
                live[key] = value.to(live[key].device)


def _pair(
    visit: Callable[[str, Any, Any], Any], state: Any, saved: Any, source: object, name: str = ""
) -> Any:
    """`map_leaves` over a state and a checkpoint at once."""

    def inner(key: Any) -> Any:
        return _pair(visit, state[key], saved[key], source, f"{name}.{key}" if name else str(key))

    if not isinstance(state, (Mapping, list, tuple)) or not _holds_live_parts(state):
        return visit(name, state, saved)
    if _keys(state) != _keys(saved):
        where = name or "the state"
        raise another_model(source, [f"{where} has {_keys(saved)} there and {_keys(state)} here"])
    if isinstance(state, Mapping):
        return {key: inner(key) for key in state}
    children = [inner(index) for index in range(len(state))]
    return getattr(state, "_make", type(state))(children)


def _holds_live_parts(value: Any) -> bool:
    """What holds none, such as a list of past losses, comes back whole, whatever its length."""
    return any(isinstance(x, Tensor) or hasattr(x, "state_dict") for x in leaves(value).values())


def optimizer_places(
    optimizer: Optimizer, saved: Any, name: str, source: object
) -> dict[str, Tensor]:
    here = [len(group["params"]) for group in optimizer.param_groups]
    groups = saved.get("param_groups", []) if isinstance(saved, dict) else []
    there = [len(group["params"]) for group in groups]
    if here != there:
        who = name or "the optimizer"
        raise another_model(source, [f"{who} has groups of {there} tensors there and {here} here"])
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    places = tensors(saved, name)
    for index, entries in saved["state"].items():
        parameter = parameters[index]
        for entry, hollow in tensors(entries, f"{name}.state.{index}".lstrip(".")).items():
            if hollow.shape == parameter.shape and _internals.is_split(parameter):
                places[entry] = _internals.zeros_split_like(parameter, hollow.dtype)
    return places


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS)


def _keys(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return sorted(value, key=repr)
    return list(range(len(value))) if isinstance(value, (list, tuple)) else []


def _shape(tensor: Tensor | None) -> object:
    return "missing" if tensor is None else list(tensor.shape)
