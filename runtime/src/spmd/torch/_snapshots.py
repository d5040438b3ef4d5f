"""A PyTorch state as the pieces that this process holds, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from numpy.typing import NDArray

from spmd import values
from spmd.checkpoints.leaves import refuse_casts
from spmd.checkpoints.snapshots.image import Cut, Pieces, Restored, Unusable, bounds_of
from spmd.torch import _internals, _state
from spmd.torch._storage import DistributedStorage, compute_everything

_NAMED = (torch.dtype, torch.layout, torch.qscheme)
_BATCH_BYTES = 2**23

# By the identity of a tensor or array: the name of its dtype, and the numbers of its pieces.
_Placed = dict[int, tuple[str, range]]


class TorchCutter:
    def __init__(self, storage: DistributedStorage) -> None:
        self._storage = storage

    def cut(self, held: Any) -> Cut:
        xm.wait_device_ops()  # For the step that `hold` set going.
        leaves = _state.leaves(held.values)
        tensors = {str(id(x)): x for x in leaves.values() if isinstance(x, torch.Tensor)}
        copies: dict[str, Any] = {}
        for batch in batches(tensors):
            copies |= _internals.copy_to_host(batch)
        placed: _Placed = {}
        return Cut(partial(_parts, held, copies, placed), True, partial(_floats, leaves, placed))

    def fit(
        self, description: Any, pieces: list[NDArray[np.uint8]], like: Any, allow_cast: bool
    ) -> Callable[[], Restored]:
        sources: dict[int, Pieces] = {}

        def hollow(entry: dict[str, Any]) -> Any:
            if "array" in entry:
                return pieces[entry["first"]].view(entry["array"]).reshape(entry["shape"]).copy()
            if "tensor" not in entry:
                return torch.device(entry["device"]) if "device" in entry else _named(entry["name"])
            tensor = torch.empty(entry["shape"], dtype=_named(entry["tensor"]), device="meta")
            own = zip(entry["bounds"], pieces[entry["first"] :])
            sources[id(tensor)] = Pieces(tensor.shape, f"V{tensor.element_size()}", list(own))
            return tensor

        saved = values.decode(description["state"], hollow)
        places = _state.places_to_load(like, saved, "it")
        if not allow_cast:
            refuse_casts("it", _state.lossy_casts(saved, places))

        def put_in_place() -> Restored:
            compute_everything()
            for name, tensor in _state.tensors(saved).items():
                self._fill(places[name], sources[id(tensor)], tensor.dtype)
            state = _state.load(like, _state.filled(saved, places), allow_cast)
            held = self._storage.hold(state)._replace(random_seed=description["seed"])
            xm.set_rng_state(held.random_seed)
            return Restored(state, held)

        return put_in_place

    def _fill(self, place: torch.Tensor, source: Pieces, dtype: torch.dtype) -> None:
        sharded = xs.wrap_if_sharded(place) if _internals.is_split(place) else None
        shards = sharded.local_shards if sharded is not None else []
        blocks = [(shard.data, shard.indices) for shard in shards] or [(place, ...)]
        # The mesh may be another, or the compiler may have split a tensor in a way of its own.
        lacks = torch.tensor([not all(source.covers(index) for _, index in blocks)])
        if self._united(lacks.to(torch.uint8)).item():
            whole = self._united(_as_bytes(source.block(...))).numpy()
            source = Pieces(source.shape, source.dtype, [(bounds_of(..., source.shape), whole)])
        for data, index in blocks:
            if (block := source.block(index)).size:
                unpadded = data[tuple(map(slice, block.shape))]
                unpadded.copy_(_as_bytes(block).view(dtype).reshape(block.shape))
        if sharded is not None:
            sharded.load_local_shards_(shards)

    def _united(self, data: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(data, dist.ReduceOp.MAX, self._storage.group)
        return data


def batches(tensors: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """A transfer holds its tensors twice for a moment."""
    batch, size = {}, 0
    for name, tensor in tensors.items():
        batch[name], size = tensor, size + tensor.nbytes
        if size >= _BATCH_BYTES * dist.get_world_size():
            yield batch
            batch, size = {}, 0
    yield batch


def _parts(held: Any, copies: dict[str, Any], placed: _Placed) -> tuple[Any, list[NDArray[Any]]]:
    """The loop may have gone on, so of a live tensor it uses only the identity."""
    pieces: list[NDArray[Any]] = []

    def describe(leaf: Any) -> dict[str, Any]:
        first = len(pieces)
        if (copy := copies.get(str(id(leaf)))) is not None:
            shape, dtype, blocks = own_blocks(copy)
            pieces.extend(blocks.values())
            placed[id(leaf)] = name_of_dtype(dtype), range(first, len(pieces))
            return {"tensor": str(dtype), "shape": shape, "first": first, "bounds": list(blocks)}
        if type(leaf) is np.ndarray and np.dtype(leaf.dtype.str) == leaf.dtype != object:
            pieces.append(leaf)
            if leaf.dtype.isnative:
                placed[id(leaf)] = leaf.dtype.name, range(first, len(pieces))
            return {"array": leaf.dtype.str, "shape": leaf.shape, "first": first}
        if isinstance(leaf, (*_NAMED, torch.device)):
            return {"device" if isinstance(leaf, torch.device) else "name": str(leaf)}
        raise Unusable(f"the state has a {type(leaf).__name__}, which they cannot hold")

    return {"state": values.encode(held.values, describe), "seed": held.random_seed}, pieces


def _floats(leaves: dict[str, Any], placed: _Placed) -> Iterator[tuple[str, str, int]]:
    for name, leaf in leaves.items():
        dtype, numbers = placed.get(id(leaf), ("", range(0)))
        yield from ((name, dtype, number) for number in numbers)


def own_blocks(copy: Any) -> tuple[list[int], torch.dtype, dict[Any, NDArray[Any]]]:
    """From what `copy_to_host` gave for a tensor: its shape, its dtype, and blocks by bounds."""
    is_whole = isinstance(copy, torch.Tensor)
    shape = list(copy.shape if is_whole else copy.global_shape)
    shards = [(..., copy)] if is_whole else [(s.indices, s.data) for s in copy.shards]
    blocks = {bounds_of(index, shape): data for index, data in shards}
    return shape, shards[0][1].dtype, {at: _as_numpy(blocks[at], at) for at in sorted(blocks)}


def name_of_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _as_numpy(data: torch.Tensor, bounds: Any) -> NDArray[Any]:
    """Without its padding, and as elements of raw bytes, since NumPy lacks some dtypes."""
    kind = f"V{data.element_size()}"
    flat = data.resolve_conj().resolve_neg().contiguous().as_strided([data.numel()], [1])
    array = flat.view(torch.uint8).numpy().view(kind).reshape(data.shape)
    index: Any = (*(slice(stop - start) for start, stop in bounds), ...)
    return np.asarray(array[index])


def _as_bytes(block: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(block.reshape(-1).view(np.uint8))


def _named(name: str) -> Any:
    found = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(found, _NAMED):
        raise Unusable(f"PyTorch has no {name}")
    return found
