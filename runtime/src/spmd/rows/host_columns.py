"""Columns that no device can hold, such as text. They stay on the host, as arrays of objects."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spmd.rows.nesting import Key
from spmd.rows.tensors import as_array, is_tensor


def names_of(on_host: Key | Iterable[Key]) -> tuple[Key, ...]:
    return (on_host,) if isinstance(on_host, (str, int)) else tuple(on_host)


def is_on_host(leaf: NDArray[Any]) -> bool:
    return leaf.dtype.kind == "O"


def is_text(value: Any) -> bool:
    """Text, or lists or arrays of it. In a batch, rows that have none may come first."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "SUT" or (is_on_host(value) and is_text(value.ravel().tolist()))
    if isinstance(value, (list, tuple)):
        return is_text(next((item for item in value if item is not None), None))
    return isinstance(value, (str, bytes))


def cell(value: Any) -> NDArray[Any]:
    """One example's value, whatever it is."""
    held = np.empty((), object)
    held[()] = _plain(value) if is_text(value) else value
    return held


def cells(values: Sequence[Any] | NDArray[Any]) -> NDArray[Any]:
    """A batch's values, one for each row."""
    values = as_array(values) if is_tensor(values) else values
    if isinstance(values, np.ndarray) and (values.ndim == 1 or is_text(values)):
        values = values.tolist()
    return np.fromiter(values, object, len(values))


def _plain(text: Any) -> Any:
    return text.tolist() if isinstance(text, (np.ndarray, np.generic)) else text
