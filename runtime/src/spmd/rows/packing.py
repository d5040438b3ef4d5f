"""Documents packed into rows of one length, where any row can be read without those before it.

A packer that streams has a state, and its rows depend on how the stream is divided among hosts.
Here each row's place follows from the documents' lengths alone. Which tokens a row holds is a
stored format, like the row order: a checkpoint holds only the step.
"""

from __future__ import annotations

import operator
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spmd.arguments import whole_number
from spmd.rows.documents import Document, documents_in, length_of

_ADDED = ("segment_ids", "positions")


class Packed:
    """A dataset whose examples are rows of `length` tokens, filled with documents in their order.

    A row is a dict of the documents' columns, `segment_ids` and `positions`. Segments count from 1
    in each row and are 0 on padding. Positions count from 0 in each segment.

    Args:
      documents: a Hugging Face `Dataset`, an Arrow table, or anything with `__len__` and
        `__getitem__`. A document is a dict of columns with a number for each token, or just its
        tokens, which get the name "tokens".
      split: whether a document that does not fit goes on in the next row. If so, only the last
        row has padding. If not, it starts the next row, and none may be longer than a row.
      lengths: each document's number of tokens. Without it, documents that are not in Arrow are
        all read once, to count them.
    """

    def __init__(
        self, documents: Any, length: int, *, split: bool = True, lengths: Any = None
    ) -> None:
        self._length = whole_number("length", length, 1)
        self._documents = documents_in(documents)
        count = len(self._documents)
        if not count:
            raise ValueError("there are no documents to pack")
        sizes = self._documents.lengths() if lengths is None else _checked(lengths, count)
        if not sizes.any():
            raise ValueError(f"there is nothing to pack: {count} documents, and no tokens")
        # Where each document starts among all the tokens, and then where the last one ends.
        self._offsets = np.concatenate([[0], np.cumsum(sizes)])
        self._starts = None if split else _starts_of_whole(self._offsets, self._length)
        first = self._read(int(np.argmax(sizes > 0)))
        if taken := [name for name in _ADDED if name in first]:
            raise ValueError(f"Packed adds {taken[0]!r} to each row; rename the documents' column")
        self._dtypes = {name: part.dtype for name, part in first.items()}
        self.fingerprint = (
            f"{count} {'split' if split else 'whole'} documents of {self._offsets[-1]} tokens in "
            f"rows of {self._length} (checksum {_checksum(sizes, first):08x})"
        )

    def __repr__(self) -> str:
        return f"Packed({self.fingerprint})"

    def __len__(self) -> int:
        if self._starts is not None:
            return len(self._starts) - 1
        return -(-int(self._offsets[-1]) // self._length)

    def __getitem__(self, index: int) -> Document:
        start, stop = self._span(range(len(self))[operator.index(index)])
        row = {name: np.zeros(self._length, dtype) for name, dtype in self._dtypes.items()}
        segments, positions = np.zeros((2, self._length), np.int32)
        at, segment = start, 0
        while at < stop:
            number = int(self._offsets.searchsorted(at, "right")) - 1
            begins, ends = self._offsets[number : number + 2].tolist()
            ends, segment, document = min(ends, stop), segment + 1, self._read(number)
            if document.keys() != row.keys():
                raise ValueError(
                    f"document {number} has the columns {list(document)}, and others {list(row)}"
                )
            place = slice(at - start, ends - start)
            for name, part in document.items():
                _put(row[name], place, part[at - begins : ends - begins], name, number)
            segments[place], positions[place] = segment, np.arange(ends - at)
            at = ends
        return {**row, "segment_ids": segments, "positions": positions}

    def _span(self, row: int) -> tuple[int, int]:
        if self._starts is not None:
            return int(self._starts[row]), int(self._starts[row + 1])
        return row * self._length, min((row + 1) * self._length, int(self._offsets[-1]))

    def _read(self, number: int) -> Document:
        document = self._documents.read(number)
        expected = self._offsets[number + 1] - self._offsets[number]
        if (found := length_of(document, number)) != expected:
            raise ValueError(
                f"document {number} has {found} tokens, but was counted as {expected}; give Packed "
                "the right lengths, and documents that are the same at each reading"
            )
        return document


def _put(column: NDArray[Any], place: slice, part: NDArray[Any], name: str, number: int) -> None:
    column[place] = part
    if part.dtype != column.dtype and (column[place] != part).any():
        raise ValueError(
            f"{name!r} is {part.dtype} in document {number}, and its values do not fit the first "
            f"document's {column.dtype}; give every document the same dtypes"
        )


def _checked(lengths: Any, count: int) -> NDArray[np.int64]:
    sizes = np.asarray(lengths)
    if sizes.shape != (count,) or sizes.dtype.kind not in "iu" or sizes.min() < 0:
        raise ValueError(
            f"lengths is {sizes.dtype}{list(sizes.shape)}; give a whole number, 0 or more, for "
            f"each of the {count} documents"
        )
    return sizes.astype(np.int64)


def _starts_of_whole(offsets: NDArray[np.int64], length: int) -> NDArray[np.int64]:
    """Where each row starts among all the tokens, if it takes documents while they fit."""
    sizes = np.diff(offsets)
    if (longer := np.flatnonzero(sizes > length)).size:
        raise ValueError(
            f"document {longer[0]} has {sizes[longer[0]]} tokens, and a row has {length} "
            f"({longer.size} of {len(sizes)} documents are too long); shorten or drop them, use a "
            f"length of {sizes.max()}, or pass split=True"
        )
    first_of_next_row = offsets.searchsorted(offsets + length, "right") - 1
    firsts = [0]
    while firsts[-1] < len(sizes):
        firsts.append(first_of_next_row.item(firsts[-1]))
    return offsets[firsts]


def _checksum(sizes: NDArray[np.int64], first: Document) -> int:
    """Another tokenizer or other text shows in the lengths, or in the first document's tokens."""
    checksum = zlib.crc32(sizes.astype("<i8").data)
    for name in sorted(first):
        checksum = zlib.crc32(first[name].astype("<f8").data, checksum)
    return checksum
