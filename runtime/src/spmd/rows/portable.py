"""Plain values, NumPy arrays and CPU tensors as text. Unlike a pickle, reading it runs no code."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from spmd import values
from spmd.rows.tensors import as_array, as_tensor, dtype_named, is_tensor


def to_text(value: Any) -> str:
    """Raises TypeError for anything else."""
    return json.dumps(values.encode(value, _encode), separators=(",", ":"))


def from_text(text: str) -> Any:
    return values.decode(json.loads(text), _decode)


def _encode(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {"kind": "mapping", "items": values.encode(dict(value), _encode)}
    if not isinstance(value, (np.ndarray, np.generic)) and not is_tensor(value):
        raise TypeError(f"a {type(value).__name__} is neither a plain value nor an array")
    array = as_array(value)
    if array.dtype.kind in "OSU":
        return {"kind": "objects", "items": values.encode(array.tolist(), _encode)}
    return {
        "kind": "tensor" if is_tensor(value) else "array",
        "dtype": array.dtype.name,
        "shape": array.shape,
        "bytes": base64.b64encode(np.asarray(array, array.dtype.name).tobytes()).decode(),
    }


def _decode(encoded: dict[str, Any]) -> Any:
    if "items" in encoded:
        items = values.decode(encoded["items"], _decode)
        return items if encoded["kind"] == "mapping" else np.array(items, object)
    data = bytearray(base64.b64decode(encoded["bytes"]))
    array = np.frombuffer(data, dtype_named(encoded["dtype"])).reshape(encoded["shape"])
    return as_tensor(array) if encoded["kind"] == "tensor" else array[()]
