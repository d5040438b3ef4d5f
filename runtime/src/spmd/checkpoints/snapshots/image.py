"""One process's part of a state, as bytes: JSON that describes it, and then its pieces. No I/O.

A *piece* is a block of one array. Its *bounds* are where it starts and stops in each dimension.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import os
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from spmd.checkpoints.finite import Block, Levels
from spmd.loop.steps import DataOrder

Bounds = Sequence[Sequence[int]]

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
# One core cannot use all that the memory can take.
_MOST_THREADS, _BYTES_PER_THREAD = 4, 2**24


class Unusable(Exception):
    """Why a snapshot cannot be taken or used. The job goes on with its stored checkpoints."""


class Cut(NamedTuple):
    # Gives a description and the pieces, or raises Unusable. The description is fit for JSON, and
    # is the same on two processes only if they hold the same pieces.
    parts: Callable[[], tuple[Any, list[NDArray[Any]]]]
    # The pieces are copies already, which the loop can neither change nor free, so it may go on.
    is_private: bool
    # After `parts`, it gives the leaf's name, the dtype's and the number of each piece to examine.
    floats: Callable[[], Iterable[tuple[str, str, int]]] = tuple


class Restored(NamedTuple):
    state: Any
    # As `Storage.hold` gives it, since no checkpoint has this state yet.
    held: Any


class Cutter(Protocol):
    """A framework's way between a state and its pieces."""

    def cut(self, held: Any) -> Cut:
        """It waits for this host's devices, and for no other host."""

    def fit(
        self, description: Any, pieces: list[NDArray[np.uint8]], like: Any, allow_cast: bool
    ) -> Callable[[], Restored]:
        """Raises Unusable or ValueError, having changed nothing, if they are of another state.

        All hosts call what it returns together. That must keep no view of a piece.
        """


class Image:
    def __init__(self, cut: Cut, order: DataOrder | None, excused: Levels | None) -> None:
        description, self._pieces = cut.parts()
        self._floats = cut.floats
        self._sizes = sizes = [piece.nbytes for piece in self._pieces]
        self._text = json.dumps([description, order, excused, sizes]).encode()
        *self._starts, self.size = _starts(len(self._text), sizes)

    @property
    def likeness(self) -> str:
        """Processes that have the same one can stand in for each other."""
        return hashlib.sha256(self._text).hexdigest()[:16]

    def write(self, body: memoryview) -> None:
        body[: _LENGTH.size + len(self._text)] = _LENGTH.pack(len(self._text)) + self._text
        work = deque(zip(self._starts, self._pieces))

        def copy() -> None:
            with suppress(IndexError):
                while True:
                    start, piece = work.popleft()
                    np.copyto(np.ndarray(piece.shape, piece.dtype, body, start), piece)

        helpers = min(_MOST_THREADS, os.cpu_count() or 1, self.size // _BYTES_PER_THREAD) - 1
        with ThreadPoolExecutor(_MOST_THREADS, "spmd-snapshot-copy") as pool:
            copies = [pool.submit(copy) for _ in range(helpers)]
            copy()
        for each in copies:
            each.result()
        self._pieces = []  # They may be views of a device's memory, which the next step can reuse.

    def blocks(self, body: memoryview) -> Iterator[Block]:
        """The floats, as they were written."""
        for leaf, dtype, at in self._floats():
            yield Block(
                leaf, dtype, np.frombuffer(body, np.uint8, self._sizes[at], self._starts[at])
            )


def read(body: memoryview) -> tuple[Any, DataOrder | None, Levels | None, list[NDArray[np.uint8]]]:
    """The description, the data's order, the excused leaves, and a view of each piece."""
    (length,) = _LENGTH.unpack_from(body)
    *head, sizes = json.loads(bytes(body[_LENGTH.size : _LENGTH.size + length]))
    description, order, excused = head
    places = zip(sizes, _starts(length, sizes))
    return description, order, excused, [np.frombuffer(body, np.uint8, *place) for place in places]


def _starts(text_length: int, sizes: list[int]) -> list[int]:
    """Of each piece, and then the end."""
    parts = [_LENGTH.size + text_length, *sizes]
    return list(itertools.accumulate(size + -size % _ALIGNMENT for size in parts))


def bounds_of(index: Any, shape: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """`index` is a slice for each dimension, or `...` for the whole."""
    slices = [slice(None)] * len(shape) if index is Ellipsis else index
    ranges = (part.indices(size) for part, size in zip(slices, shape))
    return tuple((start, max(start, stop)) for start, stop, _ in ranges)


class Pieces:
    """What a process has of one array. The pieces do not overlap."""

    def __init__(
        self, shape: Sequence[int], dtype: Any, pieces: Sequence[tuple[Bounds, NDArray[np.uint8]]]
    ) -> None:
        self.shape, self.dtype, self._pieces = tuple(shape), np.dtype(dtype), pieces

    def covers(self, index: Any) -> bool:
        wanted = bounds_of(index, self.shape)
        shared = (math.prod(_sides(_overlap(wanted, bounds))) for bounds, _ in self._pieces)
        return sum(shared) == math.prod(_sides(wanted))

    def block(self, index: Any) -> NDArray[Any]:
        """A copy, with zeros where no piece reaches."""
        wanted = bounds_of(index, self.shape)
        block = np.zeros(_sides(wanted), self.dtype)
        for bounds, data in self._pieces:
            shared = _overlap(wanted, bounds)
            piece = data.view(self.dtype).reshape(_sides(bounds))
            block[_within(wanted, shared)] = piece[_within(bounds, shared)]
        return block


def _sides(bounds: Bounds) -> list[int]:
    return [stop - start for start, stop in bounds]


def _overlap(one: Bounds, other: Bounds) -> Bounds:
    starts = [max(a[0], b[0]) for a, b in zip(one, other)]
    return [(start, max(start, min(a[1], b[1]))) for start, a, b in zip(starts, one, other)]


def _within(outer: Bounds, inner: Bounds) -> tuple[slice, ...]:
    return tuple(slice(a[0] - b[0], a[1] - b[0]) for a, b in zip(inner, outer))
