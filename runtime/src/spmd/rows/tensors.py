"""PyTorch's CPU tensors as NumPy arrays and back, sharing memory. Nothing here imports PyTorch."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(value: Any) -> NDArray[Any]:
    if not is_tensor(value):
        return np.asarray(value)
    torch = sys.modules["torch"]
    if value.dtype != torch.bfloat16:
        return np.asarray(value.detach().numpy())
    return np.asarray(value.detach().view(torch.int16).numpy().view(dtype_named("bfloat16")))


def as_tensor(array: NDArray[Any]) -> Any:
    torch = sys.modules["torch"]
    array = np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # It teaches NumPy the name.
    return np.dtype(name)
