"""Reading examples from a dataset, by the fastest way that it offers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spmd.rows import nesting as nest
from spmd.rows.local_batch import LocalBatch, from_batch, from_examples

Transform = Callable[[Any, int], Any]


class BadExample(Exception):
    """Reading or transforming failed at this place in the request, or at an unknown one."""

    def __init__(self, place: int | None) -> None:
        self.place = place


class Source:
    def __init__(self, dataset: Any, transform: Transform | None) -> None:
        self._dataset = dataset
        self._transform = transform
        self._columns = _as_columns(dataset)
        if self._columns is None and not (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        ):
            raise TypeError(
                f"a Loader needs a dataset with __len__ and __getitem__, which "
                f"{type(dataset).__name__} lacks; for a stream, use data_shard() and feed()"
            )
        self.length = len(dataset) if self._columns is None else self._columns.rows
        # PyTorch and Hugging Face use the first name, Grain the second.
        self._read_many = getattr(dataset, "__getitems__", getattr(dataset, "_getitems", None))

    def read(self, examples: NDArray[np.int64], seeds: Sequence[int]) -> LocalBatch:
        """Raises BadExample for the dataset's own errors, and ValueError for what is no batch."""
        indices = examples.tolist()
        if self._columns is None:
            values = self._read_values(indices)
        else:
            nesting = self._columns.nesting
            leaves = [column[examples] for column in self._columns.leaves]
            if self._transform is None:
                return from_batch(nest.unflatten(nesting, iter(leaves)), copy=False)
            values = [nest.unflatten(nesting, iter(row)) for row in zip(*leaves)]
        if (transform := self._transform) is not None:
            values = _each(lambda place: transform(values[place], seeds[place]), len(values))
        return from_examples(values, indices)

    def _read_values(self, indices: list[int]) -> Sequence[Any]:
        def one_by_one() -> list[Any]:
            return _each(lambda place: self._dataset[indices[place]], len(indices))

        if self._read_many is None:
            return one_by_one()
        try:
            values = list(self._read_many(indices))
            if len(values) != len(indices):
                raise ValueError(f"asked for {len(indices)} examples and got {len(values)}")
        except Exception as error:
            one_by_one()  # A batched read does not say which example is at fault.
            raise BadExample(None) from error
        return values


def _each(get: Callable[[int], Any], count: int) -> list[Any]:
    values: list[Any] = []
    try:
        for place in range(count):
            values.append(get(place))
    except Exception as error:
        # This includes StopIteration and IndexError, which a loop would take for the end.
        raise BadExample(place) from error
    return values


def _as_columns(dataset: Any) -> LocalBatch | None:
    """An array, a memory map, or a dict of them: sources that NumPy reads in one call."""
    named = isinstance(dataset, Mapping) and all(isinstance(key, str) for key in dataset)
    if not named and type(dataset) not in (np.ndarray, np.memmap):
        return None
    nesting, columns = nest.flatten(dataset)
    columns = [np.asarray(column) for column in columns]
    if len({column.shape[:1] for column in columns}) != 1 or columns[0].ndim == 0:
        names = map(nest.leaf_name, nest.paths(nesting))
        shapes = [f"{name} is {list(column.shape)}" for name, column in zip(names, columns)]
        raise ValueError(
            f"a dataset's arrays need one length, but {', '.join(shapes) or 'it has none'}"
        )
    return LocalBatch(nesting, columns)
