"""Tokenized documents, each a few named arrays of one length, by the fastest way to read them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from spmd.rows.tensors import as_array

Document = dict[str, NDArray[Any]]


class Documents(Protocol):
    def __len__(self) -> int: ...

    def read(self, index: int) -> Document: ...

    def lengths(self) -> NDArray[np.int64]: ...


def documents_in(source: Any) -> Documents:
    # A Hugging Face Dataset. One with a transform of its own has to be asked for each document.
    if isinstance(form := getattr(source, "format", None), dict) and form["type"] != "custom":
        # A shuffle or a split only lists rows. Asking for those would make a table of each.
        chosen = None if source._indices is None else source._indices.column(0).to_numpy()
        return _Table(source.data.table.select(form["columns"]), chosen)
    if hasattr(source, "itercolumns"):
        return _Table(source, None)
    is_indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if not is_indexed or isinstance(source, Mapping):
        raise TypeError(
            f"Packed needs documents that it can count and index by number, and a "
            f"{type(source).__name__} is not that; pass a list, a Hugging Face Dataset or an "
            "Arrow table"
        )
    return _Indexed(source)


class _Indexed:
    def __init__(self, source: Any) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def read(self, index: int) -> Document:
        value = self._source[index]
        named = value if isinstance(value, Mapping) else {"tokens": value}
        return {name: as_array(part) for name, part in named.items()}

    def lengths(self) -> NDArray[np.int64]:
        sizes = (length_of(self.read(index), index) for index in range(len(self)))
        return np.fromiter(sizes, np.int64, len(self))


class _Table:
    """Arrow holds each list's offsets, so no token is read to learn the lengths."""

    def __init__(self, table: Any, chosen: NDArray[Any] | None) -> None:
        self._rows = range(table.num_rows) if chosen is None else chosen
        self._columns = dict(zip(table.column_names, table.itercolumns()))
        for name, column in self._columns.items():
            if not all(hasattr(chunk, "value_lengths") for chunk in column.chunks):
                raise _not_tokens(name, "each document", column.type)
            if column.null_count and (nulls := self._of_rows(column.is_null().to_numpy())).any():
                raise _not_tokens(name, f"document {np.argmax(nulls)}", "null")

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int) -> Document:
        return {
            name: column[int(self._rows[index])].values.to_numpy(zero_copy_only=False)
            for name, column in self._columns.items()
        }

    def lengths(self) -> NDArray[np.int64]:
        first, *others = (
            self._of_rows(np.concatenate([c.value_lengths().fill_null(0) for c in column.chunks]))
            for column in self._columns.values()
        )
        for other in others:
            if (differs := other != first).any():
                index = int(np.argmax(differs))
                length_of(self.read(index), index)
        return np.asarray(first, np.int64)

    def _of_rows(self, values: NDArray[Any]) -> NDArray[Any]:
        return values if isinstance(self._rows, range) else values[self._rows]


def length_of(document: Document, index: int) -> int:
    for name, part in document.items():
        if part.ndim != 1 or part.dtype.kind not in "biuf":
            held = "text" if part.dtype.kind in "SU" else f"{part.dtype}{list(part.shape)}"
            raise _not_tokens(name, f"document {index}", held)
    if len(sizes := {len(part) for part in document.values()}) != 1:
        each = ", ".join(f"{name!r} has {len(part)}" for name, part in document.items())
        raise ValueError(
            f"the columns of document {index} need one length, but {each or 'it has none'}"
        )
    return sizes.pop()


def _not_tokens(name: str, where: str, held: object) -> ValueError:
    return ValueError(
        f"{name!r} of {where} is {held}, and not a number for each token; tokenize it, or leave "
        "it out"
    )
