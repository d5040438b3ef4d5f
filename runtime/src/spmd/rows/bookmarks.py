"""What is saved of a stream at a batch, and how that batch is known again. No I/O."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from spmd.rows.local_batch import LocalBatch, as_bytes

_SAMPLED_BYTES = 2**16
_BATCHES_REMEMBERED = 64
# A leaf that has had fewer values than this may have failed to repeat by chance.
_TELLING_VALUES = 32


class Bookmark(NamedTuple):
    """A stored form."""

    batches: int  # How many the stream has given, this one included.
    before: str | None  # Its position before this batch, if that could be had as text.
    sums: Sequence[int]  # A checksum of each of this batch's arrays.
    first_sums: Sequence[int]
    telling: Sequence[int]  # The arrays that have differed in every batch.
    length: int | None

    def is_all_of_last(self, batch: LocalBatch) -> bool:
        return _sums(batch) == list(self.sums)

    def is_last(self, batch: LocalBatch | None) -> bool:
        return self._recognises(self.sums, batch)

    def is_first(self, batch: LocalBatch | None) -> bool:
        return self._recognises(self.first_sums, batch)

    def _recognises(self, saved: Sequence[int], batch: LocalBatch | None) -> bool:
        """Labels may tell a batch again, though its images have had other random crops."""
        if batch is None or len(sums := _sums(batch)) != len(saved):
            return False
        return sums == list(saved) or any(sums[leaf] == saved[leaf] for leaf in self.telling)


class Marker:
    """Makes each batch's bookmark."""

    def __init__(self, length: int | None, last: Bookmark | None = None) -> None:
        self._length, self.last = length, last
        self._recent: deque[list[int]] = deque(maxlen=_BATCHES_REMEMBERED)
        self._repeating: set[int] = set()
        if last is not None and last.telling:
            self._repeating = set(range(len(last.sums))) - set(last.telling)

    def mark(self, batch: LocalBatch, before: str | None) -> None:
        sums = _sums(batch)
        for leaf, seen in enumerate(zip(*self._recent)):
            if sums[leaf : leaf + 1] and sums[leaf] in seen:
                self._repeating.add(leaf)
        self._recent.append(sums)
        count = self.last.batches + 1 if self.last else 1
        telling = [
            leaf
            for leaf, array in enumerate(batch.arrays)
            if count > 1 and leaf not in self._repeating and count * array.size >= _TELLING_VALUES
            # With no length to show that a script has cut its stream, seeded noise would mislead.
            if self._length is not None or array.dtype.kind in "iu"
        ]
        first = self.last.first_sums if self.last else sums
        self.last = Bookmark(count, before, sums, first, telling, self._length)


def _sums(batch: LocalBatch) -> list[int]:
    return [zlib.crc32(as_bytes(array)[:_SAMPLED_BYTES]) for array in batch.arrays]
