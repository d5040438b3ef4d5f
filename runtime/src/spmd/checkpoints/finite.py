"""Whether a state is finite, apart from the inf and NaN that it was meant to hold. No I/O.

A leaf's *level* is the worst that it holds. A leaf is *excused* up to the level that it had at the
start of the run, so a mask of -inf is in order, but not once it holds a NaN.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.wording import name_some

FINITE, INFINITE, NAN, ALL_NAN = range(4)

Levels = Mapping[str, int]


class _Form(NamedTuple):
    """Of the bits of a float, less its sign: all above `most` are NaN."""

    size: int
    most: int
    most_is_infinite: bool = True


# By name, since NumPy lacks some of them and is slow at others.
_FORMS = {
    "float8_e4m3fn": _Form(1, 0x7E, most_is_infinite=False),
    "float8_e5m2": _Form(1, 0x7C),
    "float16": _Form(2, 0x7C00),
    "bfloat16": _Form(2, 0x7F80),
    "float32": _Form(4, 0x7F80 << 16),
    "float64": _Form(8, 0x7FF0 << 48),
}
_FORMS |= {"complex64": _FORMS["float32"], "complex128": _FORMS["float64"]}


class Block(NamedTuple):
    """Some of a leaf's values. `data` has their bits, whatever its own dtype."""

    leaf: str
    dtype: str
    data: NDArray[Any]


def is_examined(dtype: str) -> bool:
    return dtype in _FORMS


def levels_of(blocks: Iterable[Block]) -> dict[str, int]:
    return worst({block.leaf: _level(block)} for block in blocks if is_examined(block.dtype))


def _level(block: Block) -> int:
    """It reads a finite block twice, and neither copies nor converts it."""
    form, data = _FORMS[block.dtype], block.data
    if not data.size:
        return FINITE
    if data.itemsize != form.size:
        data = np.ascontiguousarray(data).reshape(-1)
    order, sign = "=" if data.dtype.isnative else data.dtype.byteorder, 1 << (8 * form.size - 1)
    signed, unsigned = (data.view(f"{order}{kind}{form.size}") for kind in "iu")
    # The first finds the largest of the positive values, and the second of the negative ones.
    largest = max(int(signed.max()), int(unsigned.max()) - sign)
    if largest <= form.most:
        return INFINITE if largest == form.most and form.most_is_infinite else FINITE
    if unsigned.size == 1 or int(unsigned.flat[0]) % sign <= form.most:
        return NAN
    return ALL_NAN if int((unsigned & (sign - 1)).min()) > form.most else NAN


def worst(several: Iterable[Levels]) -> dict[str, int]:
    merged: dict[str, int] = {}
    for levels in several:
        for leaf, level in levels.items():
            merged[leaf] = max(level, merged.get(leaf, FINITE))
    return merged


def fault(levels: Levels, excused: Levels) -> str:
    """Such as "NaN in w, b", or nothing if the state counts as finite."""
    faults = {x: at for x, at in levels.items() if min(at, NAN) > excused.get(x, FINITE)}
    kinds = sorted({"inf" if level == INFINITE else "NaN" for level in faults.values()})
    return f"{' and '.join(kinds)} in {name_some(list(faults))}" if faults else ""


def excuses(initial: Levels, first: Levels, sizes: Mapping[str, int]) -> dict[str, int]:
    """`first` is the first state that the run has made, or one that nobody had examined.

    What it holds is taken as meant, unless an array has turned to NaN throughout, as weights do.
    Beside arrays, a single number is bookkeeping, such as a sum of losses that has overflowed.
    """
    has_diverged = any(at == ALL_NAN and initial.get(x, NAN) < NAN for x, at in first.items())
    singles = {leaf: NAN for leaf, size in sizes.items() if size == 1}
    bookkeeping = singles if len(singles) < len(sizes) else {}
    meant = worst([bookkeeping, initial, {} if has_diverged else first])
    return {leaf: min(level, NAN) for leaf, level in sorted(meant.items()) if level}
