"""Reading examples from a dataset, by the fastest way that it offers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spmd.rows import crosswise
from spmd.rows import nesting as nest
from spmd.rows.host_columns import cells, is_text
from spmd.rows.local_batch import LocalBatch, flatten_columns, from_batch, from_examples, ragged
from spmd.rows.tensors import as_array, as_tensor, is_tensor

Transform = Callable[[Any, int], Any]
Collate = Callable[[list[Any]], Any]

# Copying this much takes about as long as waking a thread.
_INSTANT_BYTES = 256 * 1024


class BadExample(Exception):
    """Reading or transforming failed at this place in the request, or at an unknown one."""

    def __init__(self, place: int | None) -> None:
        self.place = place


class Source:
    def __init__(
        self,
        dataset: Any,
        transform: Transform | None,
        collate: Collate | None,
        on_host: Sequence[nest.Key],
    ) -> None:
        self._dataset, self._on_host = dataset, on_host
        self._transform, self._collate = transform, collate
        self.needs_seeds = transform is not None
        self._reads_examples = transform is not None or collate is not None
        self._columns = _as_columns(dataset, on_host)
        if self._columns is None and not (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        ):
            raise TypeError(
                f"a Loader needs a dataset with __len__ and __getitem__, which "
                f"{type(dataset).__name__} lacks; for a stream, use data_shard() and feed()"
            )
        self.length = len(dataset) if self._columns is None else self._columns.rows
        leaves = [] if self._columns is None else flatten_columns(dataset, on_host)[1]
        self._were_tensors = [is_tensor(leaf) for leaf in leaves]
        columns = [] if self._columns is None else self._columns.leaves
        self._columns_are_ready = not on_host and all(
            column.dtype.kind in "biuf" and column.dtype.isnative for column in columns
        )
        # PyTorch and Hugging Face use the first name, Grain the second.
        self._read_many = getattr(dataset, "__getitems__", getattr(dataset, "_getitems", None))

    def is_instant(self, rows: int) -> bool:
        """Whether reading so many rows is just a small copy in memory."""
        if self._columns is None or self._reads_examples:
            return False
        columns = self._columns.leaves
        small = rows * sum(column[:1].nbytes for column in columns) <= _INSTANT_BYTES
        return small and all(map(_is_in_memory, columns))

    def read(self, examples: NDArray[np.int64], seeds: Sequence[int]) -> LocalBatch:
        """Raises BadExample for the dataset's own errors, and ValueError for what is no batch."""
        values: Iterator[Any]
        if self._columns is None:
            values = self._read_values(examples.tolist())
        else:
            nesting = self._columns.nesting
            leaves = [column[examples] for column in self._columns.leaves]
            if not self._reads_examples and self._columns_are_ready:
                return LocalBatch(nesting, leaves)
            if not self._reads_examples:
                return from_batch(nest.unflatten(nesting, iter(leaves)), self._on_host, copy=False)
            # The user's functions get tensors where the dataset has tensors.
            given = [as_tensor(x) if was else x for x, was in zip(leaves, self._were_tensors)]
            values = (nest.unflatten(nesting, iter(row)) for row in zip(*given))
        if self._transform is not None:
            values = _each(self._transform, values, seeds)
        if self._collate is not None:
            return _collated(self._collate, list(values), self._on_host)
        return from_examples(values, examples.tolist(), self._on_host)

    def _read_values(self, indices: list[int]) -> Iterator[Any]:
        one_by_one = _each(self._dataset.__getitem__, indices)
        if self._read_many is None:
            return one_by_one
        try:
            values = list(self._read_many(indices))
            if len(values) != len(indices):
                raise ValueError(f"asked for {len(indices)} examples and got {len(values)}")
        except Exception as error:
            list(one_by_one)  # A batched read does not say which example is bad.
            raise BadExample(None) from error
        return iter(values)


def _collated(collate: Collate, values: list[Any], on_host: Sequence[nest.Key]) -> LocalBatch:
    try:
        value = collate(values)
    except Exception as error:
        raise BadExample(None) from error
    # A copy, because it may refill its buffer while a transfer still reads it.
    batch = from_batch(value, on_host, copy=True)
    if batch.rows != len(values):
        raise ValueError(
            f"collate_fn made {batch.rows} rows of {len(values)} examples; it must make one row of "
            "each, along the first axis. To pack or drop examples, use data_shard() and feed()"
        )
    return batch


def _each(function: Callable[..., Any], *columns: Iterable[Any]) -> Iterator[Any]:
    for place, arguments in enumerate(zip(*columns)):
        try:
            value = function(*arguments)
        except Exception as error:
            # This includes StopIteration and IndexError, which a loop would take for the end.
            raise BadExample(place) from error
        yield value


def _is_in_memory(array: Any) -> bool:
    """False for any view of a memory map, or of some other buffer that NumPy does not own."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return isinstance(array, np.ndarray) or is_tensor(array)


def _as_columns(dataset: Any, on_host: Sequence[nest.Key]) -> LocalBatch | None:
    """An array, a memory map, or a dict of them: sources that NumPy reads in one call."""
    named = isinstance(dataset, Mapping) and all(isinstance(key, str) for key in dataset)
    if not named and type(dataset) not in (np.ndarray, np.memmap) and not is_tensor(dataset):
        return None
    nesting, values = flatten_columns(dataset, on_host)
    if column := _a_list(nesting, ()) or crosswise.listed_rows(nesting, values, tensors_too=True):
        raise TypeError(
            f"a dict is read as columns, but {column}; make it one array with np.stack, or pass "
            "a list of examples as the dataset. If each is a column, give each a name"
        )
    names = [nest.leaf_name(path) for path in nest.paths(nesting)]
    held = [nest.leaf_name((key,)) for key in on_host]
    columns = [_as_column(name, value, name in held) for name, value in zip(names, values)]
    if len({column.shape[:1] for column in columns}) != 1 or columns[0].ndim == 0:
        shapes = [f"{name} is {list(column.shape)}" for name, column in zip(names, columns)]
        raise ValueError(
            f"a dataset's arrays need one length, but {', '.join(shapes) or 'it has none'}"
        )
    return LocalBatch(nesting, columns)


def _a_list(nesting: nest.Nesting, path: nest.Path) -> str | None:
    """In a dataset, a list of any length holds rows, each of which would be taken for a column."""
    if nesting is None:
        return None
    if nesting.kind is list:
        return crosswise.describe(path, nesting)
    inner = (_a_list(child, (*path, key)) for key, child in zip(nesting.keys, nesting.children))
    return next(filter(None, inner), None)


def _as_column(name: str, value: Any, on_host: bool) -> NDArray[Any]:
    if isinstance(value, (list, tuple)) and (on_host or is_text(value)):
        return cells(value)
    # NumPy would read anything else whole, on every host.
    if not isinstance(value, (np.ndarray, list)) and not is_tensor(value):
        raise TypeError(
            f"a dict is read as columns, but {name} is a {type(value).__name__}; "
            "make it a NumPy array, or pass it as the dataset"
        )
    try:
        return as_array(value)
    except ValueError as error:
        raise ragged(name) from error
