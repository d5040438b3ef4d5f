"""The mean of a nest of tensors over the islands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch_xla.distributed.spmd as xs
from numpy.typing import NDArray
from torch import nn
from torch.utils import _pytree

from spmd.checkpoints.snapshots.image import bounds_of
from spmd.islands import means
from spmd.islands.current import current_islands, require_copies
from spmd.islands.parts import Index, Part
from spmd.rows.tensors import as_array, as_tensor
from spmd.torch import _internals
from spmd.torch._start import joined
from spmd.torch._storage import compute_everything

Tree = TypeVar("Tree")


def mean_over_islands(tree: Tree, weight: Any = 1, *, bfloat16: bool = False) -> Tree:
    """The weighted mean over the live islands, sharded as given, with the same bits on each.

    Every process of every island must call it. It calls `torch_xla.sync()`, and returns new tensors
    with no history. Without islands it returns `tree`.

    Args:
      tree: tensors of floats, plain floats and None, in lists, tuples and dicts. A model stands
        for its gradients, which are replaced by their means, sharded like its parameters.
      weight: this island's share, such as `mask.sum()`. With 0, its tree may hold anything.
      bfloat16: round float32 and float64 on the wire. The result keeps its dtypes.
    """
    if not means.has_islands():
        return tree
    require_copies("mean_over_islands()")
    leaves: dict[str, Any] = {}
    owners: dict[str, nn.Parameter] = {}
    pairs, structure = _pytree.tree_flatten_with_path(tree)
    given = {f"tree{_pytree.keystr(keys)}": leaf for keys, leaf in pairs}
    for name, leaf in given.items():
        if isinstance(leaf, nn.Module):
            owners |= {f"{name}.{k}.grad": x for k, x in leaf.named_parameters() if _has_grad(x)}
        elif leaf is not None:
            leaves[name] = leaf
    split_like_parameters(owners.values())
    leaves |= {name: owner.grad for name, owner in owners.items()}
    mean = start_mean(leaves, weight=weight, bfloat16=bfloat16)()
    for name, owner in owners.items():
        owner.grad = mean[name]
    result: Tree = structure.unflatten(mean.get(name, leaf) for name, leaf in given.items())
    return result


def split_like_parameters(parameters: Iterable[nn.Parameter]) -> None:
    """Their gradients. Left to itself, the compiler may give every device the whole of one."""
    for owner in parameters:
        if _has_grad(owner) and _internals.is_split(owner):
            owner.grad = _internals.sharded(owner.grad, _internals.sharding_of(owner))


def _has_grad(parameter: nn.Parameter) -> bool:
    return parameter.grad is not None


def unwrapped(leaf: Any) -> Any:
    """`mark_sharding` returns a wrapper, which torch_xla's own functions do not take."""
    return leaf.global_tensor if isinstance(leaf, xs.XLAShardedTensor) else leaf


def start_mean(
    leaves: dict[str, Any], label: str = "", *, weight: Any = 1, bfloat16: bool = False
) -> Callable[[], dict[str, Any]]:
    """The result awaits the mean. Tensors on the devices may be changed meanwhile."""
    islands = current_islands(joined().peers())
    assert islands
    for name, leaf in leaves.items():
        means.require_floats(name, leaf)
    # In one program, the weight included. Each read would otherwise be a program of its own.
    compute_everything()
    weight = unwrapped(weight).detach().cpu() if torch.is_tensor(weight) else weight
    number = means.checked_weight(weight)
    tensors = {name: unwrapped(leaf) for name, leaf in leaves.items() if torch.is_tensor(leaf)}
    copies = _internals.copy_to_host(tensors)
    parts: list[Part] = []
    makers: dict[str, tuple[slice, means.Maker]] = {}
    for name in sorted(leaves):
        path, first = f"{label} {name}".lstrip(), len(parts)
        make: means.Maker
        if name not in tensors:
            parts.append(means.whole_part(path, np.asarray(leaves[name])))
            make = functools.partial(means.as_given, leaves[name])
        elif torch.is_tensor(copies[name]):
            part, make = _of_whole(path, tensors[name].device, as_array(copies[name].contiguous()))
            parts.append(part)
        else:
            own, make = _of_shards(path, tensors[name], copies[name].shards)
            parts += own
        makers[name] = slice(first, len(parts)), make
    exchange = islands.start(parts, number, bfloat16)

    def result() -> dict[str, Any]:
        arrays = exchange.result().arrays
        return {name: make(arrays[own]) for name, (own, make) in makers.items()}

    return result


def _of_whole(path: str, device: torch.device, data: NDArray[Any]) -> tuple[Part, means.Maker]:
    """Hosts divide a large one on their own side. On the devices, it might stay divided."""
    hosts, shape, dtype = dist.get_world_size(), data.shape, data.dtype
    if hosts == 1 or data.nbytes < means.SPREAD_BYTES or device.type != "xla":
        return means.whole_part(path, data), lambda arrays: _on_device(device, arrays[0])
    axis = int(np.argmax(shape))
    length, each = shape[axis], -(-shape[axis] // hosts)
    start, stop = (min(length, (dist.get_rank() + end) * each) for end in (0, 1))
    index = tuple((start, stop) if at == axis else (0, size) for at, size in enumerate(shape))

    def make(arrays: list[NDArray[Any]]) -> Any:
        own = np.moveaxis(arrays[0], axis, 0)
        whole = np.zeros((hosts * each, *own.shape[1:]), dtype)
        whole[start:stop] = own
        rows = torch.from_numpy(whole.reshape(hosts, -1).view(np.uint8))
        dist.all_gather(list(rows), rows[dist.get_rank()].clone())
        return _on_device(device, np.moveaxis(whole[:length], 0, axis))

    return Part(path, shape, index, data.take(np.arange(start, stop), axis)), make


def _of_shards(path: str, tensor: Any, shards: list[Any]) -> tuple[list[Part], means.Maker]:
    """A tensor that does not divide evenly has padding in its last shards, which stays here."""
    shape, padded = tuple(tensor.shape), tuple(shards[0].data.shape)
    sharding = _internals.sharding_of(tensor)
    of_device = [bounds_of(shard.indices, shape) for shard in shards]
    blocks = {at: as_array(shard.data)[_unpadded(at)] for at, shard in zip(of_device, shards)}
    indices = sorted(blocks)

    def make(arrays: list[NDArray[Any]]) -> Any:
        tiles = {}
        for index, array in zip(indices, arrays):
            tile = array
            if array.shape != padded:
                tile = np.zeros(padded, array.dtype)
                tile[_unpadded(index)] = array
            tiles[index] = as_tensor(tile)
        return _internals.global_tensor([tiles[index] for index in of_device], sharding, shape)

    return [Part(path, shape, at, np.ascontiguousarray(blocks[at])) for at in indices], make


def _unpadded(index: Index) -> tuple[slice, ...]:
    return tuple(slice(stop - start) for start, stop in index)


def _on_device(device: torch.device, array: NDArray[Any]) -> Any:
    tensor = as_tensor(array)
    if device.type != "xla":
        return tensor.to(device)
    # With `to`, a scalar that is 0 or 1 would become a constant, and so make another program.
    copies = [tensor] * len(_internals.local_device_ids())
    return _internals.global_tensor(copies, _internals.unsplit(), tensor.shape)
