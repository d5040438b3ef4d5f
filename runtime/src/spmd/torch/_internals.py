"""Every use of torch_xla's private names, so that a new release can break only this file."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import torch
import torch_xla
import torch_xla.distributed.spmd as xs

_NATIVE = "torch_xla._XLAC"
_NEEDED = {
    "OpSharding": _NATIVE,
    "_global_tensor_from_cpu_shards": _NATIVE,
    "_get_xla_op_sharding": _NATIVE,
    "_get_xla_sharding_type": _NATIVE,
    "_xla_get_runtime_devices": _NATIVE,
    "_xla_mark_sharding": _NATIVE,
    "_xla_sync_multi": _NATIVE,
    "_sharded_cpu_state_dict": "torch_xla.experimental.distributed_checkpoint._helpers",
}


def _private(name: str) -> Any:
    home = _NEEDED[name]
    try:
        return getattr(torch_xla._XLAC if home == _NATIVE else importlib.import_module(home), name)
    except (AttributeError, ImportError) as error:
        raise RuntimeError(
            f"spmd.torch needs {home}.{name}, which torch_xla {torch_xla.__version__} lacks; "
            "install torch_xla 2.9"
        ) from error


def require_all() -> None:
    """So that a release which lacks one fails at the start, and not at the first save."""
    for name in _NEEDED:
        _private(name)


def device_id(name: str) -> int:
    """A mesh calls "TPU:5" 5. These run from 0 without gaps, which the hardware's ids need not."""
    return int(name.rpartition(":")[2])


def local_device_ids() -> list[int]:
    """In the order that `global_tensor` takes their shards."""
    return [device_id(name) for name in _private("_xla_get_runtime_devices")()]


def global_tensor(shards: list[torch.Tensor], sharding: Any, shape: Sequence[int]) -> Any:
    """The public ways want the whole tensor on each host, or rows split over every mesh axis."""
    return _private("_global_tensor_from_cpu_shards")(shards, sharding, list(shape))


def is_split(tensor: torch.Tensor) -> bool:
    """False for a tensor that each host has whole."""
    if tensor.device.type != "xla":
        return False
    kind = _private("_get_xla_sharding_type")(tensor)
    return kind is not None and int(kind) in (xs.ShardingType.TILED, xs.ShardingType.PARTIAL)


def sharding_of(tensor: torch.Tensor) -> Any:
    return _private("_get_xla_op_sharding")(tensor) if is_split(tensor) else unsplit()


def unsplit() -> Any:
    return _private("OpSharding")([], [], [], int(xs.ShardingType.REPLICATED))


def sharded(tensor: Any, sharding: Any) -> torch.Tensor:
    """A copy. Marking a tensor that is already computed would take it through the host."""
    tensor = tensor.detach()
    copy: torch.Tensor = tensor & tensor if tensor.dtype == torch.bool else tensor * 1
    _private("_xla_mark_sharding")(copy, sharding)
    return copy


def zeros_split_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    zeros = torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
    _private("_xla_mark_sharding")(zeros, sharding_of(tensor))
    return zeros


def compute(tensors: list[torch.Tensor]) -> None:
    """Unlike `torch_xla.sync`, it does not move the random seed on."""
    if tensors:
        _private("_xla_sync_multi")(tensors, devices=[], wait=True)


def copy_to_host(tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """This host's shards of each, as SPMDSavePlanner takes them. Training may then go on."""
    split = {name: tensor for name, tensor in tensors.items() if is_split(tensor)}
    shards = _private("_sharded_cpu_state_dict")(split) if split else {}
    return {
        name: shards[name] if name in split else tensor.detach().to("cpu", copy=True)
        for name, tensor in tensors.items()
    }
