"""A seeded permutation of any length that is computed, not stored.

This is a stored format: a checkpoint holds only a seed and a step, so any change to the numbers
that come out of here changes the data of every resumed run. Nothing in it depends on NumPy's
generators, whose streams may change between releases.
"""

from __future__ import annotations

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

_KEYS = 8
# A Feistel network mixes poorly when its halves have only two or three values.
_SMALLEST_HALF = 4


def permute(positions: NDArray[np.int64], length: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """The examples at these positions of the epoch's shuffle of `range(length)`."""
    # The network permutes a rectangle just larger than the dataset. A value that lands outside the
    # dataset goes through again, which keeps the map one-to-one.
    height = max(math.isqrt(length - 1) + 1, _SMALLEST_HALF)
    width = max(-(-length // height), _SMALLEST_HALF)
    keys = _keys("order", seed, epoch)
    values = _feistel(positions.astype(np.uint64), height, width, keys)
    while (outside := values >= np.uint64(length)).any():
        values[outside] = _feistel(values[outside], height, width, keys)
    return values.astype(np.int64)


def example_seeds(examples: NDArray[np.int64], seed: int, epoch: int) -> list[int]:
    """A seed for each example, new in each epoch. It has 32 bits, which every generator takes."""
    keys = _keys("example", seed, epoch)
    hashed = _mix(_mix(examples.astype(np.uint64) + keys[0]) + keys[1])
    return list((hashed >> np.uint64(32)).tolist())


def _keys(purpose: str, seed: int, epoch: int) -> NDArray[np.uint64]:
    digest = hashlib.blake2b(f"{purpose} {seed} {epoch}".encode(), digest_size=8 * _KEYS)
    return np.frombuffer(digest.digest(), "<u8")


def _feistel(
    values: NDArray[np.uint64], height: int, width: int, keys: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    rows, columns = np.uint64(height), np.uint64(width)
    row, column = values // columns, _remainder(values, columns)
    for row_key, column_key in keys.reshape(-1, 2):
        row = _remainder(row + _remainder(_mix(column + row_key), rows), rows)
        column = _remainder(column + _remainder(_mix(row + column_key), columns), columns)
    return np.asarray(row * columns + column)


def _remainder(values: NDArray[np.uint64], divisor: np.uint64) -> NDArray[np.uint64]:
    """NumPy divides by a scalar several times faster than it takes `%`."""
    return np.asarray(values - values // divisor * divisor)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
