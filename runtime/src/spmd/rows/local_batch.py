"""One host's rows of a batch as NumPy arrays, and the form that all batches must share."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.rows import nesting as nest
from spmd.rows.crosswise import listed_rows
from spmd.rows.host_columns import cell, cells, is_on_host, is_text
from spmd.rows.nesting import Key, Nesting
from spmd.rows.tensors import as_array, dtype_named


class Form(NamedTuple):
    """A batch's nesting and, for each leaf, the dtype and the shape of one row."""

    nesting: Nesting
    leaves: tuple[tuple[np.dtype[Any], tuple[int, ...]], ...]

    def describe(self) -> dict[str, str]:
        names = map(nest.leaf_name, nest.paths(self.nesting))
        return {name: f"{dtype}{list(shape)}" for name, (dtype, shape) in zip(names, self.leaves)}

    def require(self, other: Form, whose: str) -> None:
        """Hosts do not compare each batch, so one that changed form would run another program."""
        if other == self:
            return
        ours, theirs = self.describe(), other.describe()
        for name in {**ours, **theirs}:
            if ours.get(name) != theirs.get(name):
                raise ValueError(
                    f"a row of {name} is {theirs.get(name, 'missing')} in {whose}, but was "
                    f"{ours.get(name, 'missing')} before; give every example the same keys, shapes "
                    "and dtypes"
                )

    def to_json(self) -> Any:
        return [nest.to_json(self.nesting), [(dtype.name, shape) for dtype, shape in self.leaves]]

    @classmethod
    def from_json(cls, encoded: Any) -> Form:
        nesting, leaves = encoded
        return cls(nest.from_json(nesting), tuple((dtype_named(d), tuple(s)) for d, s in leaves))

    def empty(self) -> LocalBatch:
        return LocalBatch(self.nesting, [np.zeros((0, *s), dtype) for dtype, s in self.leaves])


class LocalBatch(NamedTuple):
    nesting: Nesting
    leaves: list[NDArray[Any]]

    @property
    def rows(self) -> int:
        return len(self.leaves[0])

    @property
    def form(self) -> Form:
        return Form(self.nesting, tuple([(leaf.dtype, leaf.shape[1:]) for leaf in self.leaves]))

    @property
    def arrays(self) -> list[NDArray[Any]]:
        """The leaves that go to the devices."""
        return [leaf for leaf in self.leaves if not is_on_host(leaf)]

    def padded(self, rows: int) -> list[NDArray[Any]]:
        """Padding is zeros, which every host can make alike without reading anything."""
        if rows == self.rows:
            return self.leaves
        return [
            np.concatenate([leaf, np.zeros((rows - len(leaf), *leaf.shape[1:]), leaf.dtype)])
            for leaf in self.leaves
        ]

    def checksum(self, rows: slice = slice(None)) -> int:
        checksum = 0
        for leaf in self.arrays:
            checksum = zlib.crc32(as_bytes(leaf[rows]), checksum)
        return checksum


def as_bytes(array: NDArray[Any]) -> memoryview:
    return array.ravel().view(np.uint8).data


def flatten_columns(batch: Any, on_host: Sequence[Key]) -> tuple[Nesting, list[Any]]:
    """A DataLoader gives a column of text as a tuple."""

    def whole(path: nest.Path, value: Any) -> bool:
        is_tuple_of_text = isinstance(value, tuple) and all(isinstance(v, str) for v in value)
        return _is_named(path, on_host) or (is_tuple_of_text and bool(value))

    return nest.flatten(batch, whole)


def from_batch(batch: Any, on_host: Sequence[Key], *, copy: bool) -> LocalBatch:
    """From a nest of arrays whose first axis is the row."""
    nesting, values = flatten_columns(batch, on_host)
    if column := listed_rows(nesting, values, tensors_too=False):
        raise ValueError(
            f"{column}; if they are its rows, make it one array with np.stack. "
            "If each is a column, give each a name"
        )
    leaves = _leaves(nesting, values, on_host, _column_of_cells, copy)
    if not leaves:
        raise ValueError(f"a batch must hold at least one array, but is {batch!r}")
    if leaves[0].ndim == 0 or len({leaf.shape[:1] for leaf in leaves}) > 1:
        shapes = (f"{_name(nesting, i)} is {list(leaf.shape)}" for i, leaf in enumerate(leaves))
        raise ValueError(f"every leaf needs the same number of rows first, but {', '.join(shapes)}")
    return LocalBatch(nesting, leaves)


def from_examples(
    values: Iterable[Any], examples: Sequence[int], on_host: Sequence[Key]
) -> LocalBatch:
    """Stack examples, each as it comes, so that only one is held. `examples` are their indices."""
    stacked: list[NDArray[Any]] = []
    whole = (lambda path, _: _is_named(path, on_host)) if on_host else None
    for row, (value, example) in enumerate(zip(values, examples)):
        nesting, leaves = nest.flatten(value, whole)
        try:
            arrays = _leaves(nesting, leaves, on_host, cell, False)
        except ValueError as error:
            raise ValueError(f"in example {example}, {error}") from None
        if not arrays:
            raise ValueError(f"example {example} is {value!r}; it must hold at least one array")
        form = Form(nesting, tuple([(array.dtype, array.shape) for array in arrays]))
        if row == 0:
            first = form
            stacked = [np.empty((len(examples), *array.shape), array.dtype) for array in arrays]
        elif form != first:
            first.require(form, f"example {example}")
        for column, array in zip(stacked, arrays):
            column[row, ...] = array
    return LocalBatch(first.nesting, stacked)


def concatenate(parts: Sequence[LocalBatch], whose: str) -> LocalBatch:
    for part in parts[1:]:
        parts[0].form.require(part.form, whose)
    columns = zip(*(part.leaves for part in parts))
    return LocalBatch(parts[0].nesting, [np.concatenate(column) for column in columns])


def _is_named(path: nest.Path, on_host: Sequence[Key]) -> bool:
    return len(path) == 1 and path[0] in on_host


def _column_of_cells(value: Any) -> NDArray[Any]:
    """One value for a whole batch is left for the check of the rows to name."""
    is_single = isinstance(value, (str, bytes, dict)) or not np.iterable(value)
    return cell(value) if is_single else cells(value)


def _named_leaves(nesting: Nesting, on_host: Sequence[Key]) -> list[int]:
    paths = nest.paths(nesting) if on_host else []
    if unknown := [key for key in on_host if (key,) not in paths]:
        held = ", ".join(map(nest.leaf_name, paths))
        raise ValueError(f"on_host names {unknown[0]!r}, but there is only {held}")
    return [paths.index((key,)) for key in on_host]


def _leaves(
    nesting: Nesting,
    values: list[Any],
    on_host: Sequence[Key],
    hold: Callable[[Any], NDArray[Any]],
    copy: bool,
) -> list[NDArray[Any]]:
    named = _named_leaves(nesting, on_host) if on_host else ()
    leaves, on_devices = [], 0
    for i, value in enumerate(values):
        stays = i in named or is_text(value)
        leaves.append(hold(value) if stays else _numeric(nesting, i, value, copy))
        on_devices += not stays
    if leaves and not on_devices:
        raise ValueError(
            f"{_name(nesting, 0)} holds {type(next(leaves[0].flat, '')).__name__}, which stays on "
            "the host, and there is no array for the devices; tokenize it, or add one"
        )
    return leaves


def _numeric(nesting: Nesting, index: int, value: Any, copy: bool) -> NDArray[Any]:
    try:
        array = np.array(as_array(value)) if copy else as_array(value)
    except ValueError as error:
        raise ragged(_name(nesting, index)) from error
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        held = type(array.flat[0]).__name__ if array.size else array.dtype
        raise ValueError(
            f"{_name(nesting, index)} holds {held}, which no device can; "
            "turn it into numbers, leave it out, or name it in on_host"
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def ragged(name: str) -> ValueError:
    return ValueError(f"{name} is ragged; pad it to one length, or name it in on_host")


def _name(nesting: Nesting, index: int) -> str:
    return nest.leaf_name(nest.paths(nesting)[index])
