"""One process's parts for one round: checked, put in order, and cut into chunks. No I/O."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.islands.parts import Index, Part

Array = NDArray[Any]

# On the wire. Smaller chunks would cost more in Python, and larger ones in cache and memory.
_CHUNK_BYTES, _ROW_BYTES = 2**22, 2**24
_MOST_PIECES = 32
_FLOATS = ("float16", "bfloat16", "float32", "float64")


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]


def as_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Run:
    """The shards of one dtype, as if they lay end to end."""

    def __init__(self, shards: Sequence[Array], bfloat16: bool) -> None:
        self.dtype = shards[0].dtype
        self.wire = _bfloat16() if bfloat16 and self.dtype.itemsize > 2 else self.dtype
        self._shards = shards
        self.starts = [0, *itertools.accumulate(shard.size for shard in shards)]
        self.size = self.starts[-1]

    def cut(self, start: int, stop: int) -> list[Array]:
        """In the wire's dtype. The pieces are views where they can be, unless they are many."""
        at, pieces = bisect.bisect_right(self.starts, start) - 1, []
        while at < len(self._shards) and self.starts[at] < stop:
            first = self.starts[at]
            pieces.append(_stretch(self._shards[at], max(start - first, 0), stop - first))
            at += 1
        if len(pieces) > _MOST_PIECES:
            pieces = [np.concatenate(pieces)]
        with np.errstate(all="ignore"):
            return [piece.astype(self.wire, copy=False) for piece in pieces]


class Row(NamedTuple):
    """A stretch of a run, with one chunk for each island. Chunk i ends where i + 1 begins."""

    run: int
    bounds: list[int]


class Cargo:
    def __init__(self, parts: Sequence[Part], bfloat16: bool) -> None:
        self._keys = [(part.path, _checked_index(part)) for part in parts]
        unique = dict(sorted(dict(zip(self._keys, parts)).items(), key=lambda entry: entry[0]))
        # By path: the leaf's dtype and shape, and this process's shards of it.
        self._leaves: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._shards: dict[str, list[Index]] = {}
        by_dtype: dict[str, list[Array]] = {}
        self._places = {}
        names = {dtype: str(dtype) for dtype in {part.data.dtype for part in parts}}
        for part in parts:
            leaf = names[part.data.dtype], tuple(map(int, part.shape))
            if leaf[0] not in _FLOATS:
                raise ValueError(
                    f"{part.path or 'the value'} is {leaf[0]}, and a mean over islands takes only "
                    f"{', '.join(_FLOATS)}; cast it, or leave it out"
                )
            if self._leaves.setdefault(part.path, leaf) != leaf:
                raise ValueError(f"two different leaves have the path {part.path}; rename one")
        for (path, index), part in unique.items():
            shards = by_dtype.setdefault(name := names[part.data.dtype], [])
            self._places[path, index] = list(by_dtype).index(name), len(shards), part.data.shape
            self._shards.setdefault(path, []).append(index)
            shards.append(part.data)
        self.runs = [Run(shards, bfloat16) for shards in by_dtype.values()]
        self.tree = digest(sorted(self._leaves.items()))
        self.layout = digest((self.tree, self._shards, bfloat16))

    def outline(self) -> dict[str, list[str]]:
        """What `tree` and `layout` sum up, in words, by path."""
        return {
            path: [f"{dtype}{list(shape)}", " and ".join(map(_shown, self._shards[path]))]
            for path, (dtype, shape) in self._leaves.items()
        }

    def rows(self, islands: int) -> list[Row]:
        rows, row_bytes = [], min(islands * _CHUNK_BYTES, _ROW_BYTES)
        for number, run in enumerate(self.runs):
            chunks = islands * math.ceil(run.size * run.wire.itemsize / row_bytes)
            for first in range(0, chunks, islands):
                ends = range(first, first + islands + 1)
                rows.append(Row(number, [run.size * end // chunks for end in ends]))
        return rows

    def split(self, flats: Sequence[Array]) -> list[Array]:
        """One view for each part that was given, of one flat array for each run."""
        views = {}
        for key, (run, at, shape) in self._places.items():
            start, stop = self.runs[run].starts[at : at + 2]
            views[key] = flats[run][start:stop].reshape(shape)
        return [views[key] for key in self._keys]


def _stretch(shard: Array, start: int, stop: int) -> Array:
    """Of its elements in C order. A strided shard is copied only by the rows that this needs."""
    if shard.flags.c_contiguous or shard.ndim == 1:
        return shard.reshape(-1)[start:stop]
    width = shard[0].size
    first, last = start // width, -(-min(stop, shard.size) // width)
    rows = shard[first] if last - first == 1 else np.ascontiguousarray(shard[first:last])
    return _stretch(rows, start - first * width, stop - first * width)


def _checked_index(part: Part) -> Index:
    index = tuple((int(start), int(stop)) for start, stop in part.index)
    if tuple(stop - start for start, stop in index) != part.data.shape:
        raise ValueError(
            f"the shard {_shown(index)} of {part.path} has data of shape {part.data.shape}; "
            "give each shard its own index"
        )
    return index


def _shown(index: Index) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in index)}]"


def _bfloat16() -> np.dtype[Any]:
    try:
        import ml_dtypes
    except ImportError as error:
        raise ImportError(
            "bfloat16 between islands needs the package ml-dtypes; "
            "install it in the job's image, or on its machines"
        ) from error
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype
