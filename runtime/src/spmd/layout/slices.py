"""The box of chips that a TPU name such as `v5p-128` usually stands for."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

_CUBE_SIDE = 4
# For each generation: how many sides a slice has, what a name counts per chip, and the most chips.
_GENERATIONS = {
    "v2": (2, 2, 256),
    "v3": (2, 2, 1024),
    "v4": (3, 2, 4096),
    "v5e": (2, 1, 256),
    "v5p": (3, 2, 8960),
    "v6e": (2, 1, 256),
    "tpu7x": (3, 2, 9216),
}


class TpuBox(NamedTuple):
    generation: str
    sides: tuple[int, ...]
    host_sides: tuple[int, int, int]


def tpu_box(accelerator: str, topology: str | None = None) -> TpuBox:
    match = re.fullmatch(r"(\w+)-(\d+)", accelerator.replace("v5litepod", "v5e"))
    if not match or match[1] not in _GENERATIONS:
        raise ValueError(
            f"{accelerator!r} is not a TPU; use a name like v5p-128, "
            f"of the generations {', '.join(_GENERATIONS)}"
        )
    generation, size = match[1], int(match[2])
    rank, per_chip, most = _GENERATIONS[generation]
    counts = _chip_counts(generation, rank, most)
    if size % per_chip or size // per_chip not in counts:
        nearest = sorted(counts, key=lambda chips: abs(chips * per_chip - size))[:2]
        names = " and ".join(f"{generation}-{chips * per_chip}" for chips in sorted(nearest))
        raise ValueError(f"there is no {accelerator}; the nearest are {names}")
    chips = size // per_chip
    sides = _usual_sides(chips, rank)
    if topology is not None:
        usual = sides
        sides = tuple(int(side) if side.isdecimal() else 0 for side in topology.split("x"))
        of_cubes = len(sides) == rank == 3 and not any(side % _CUBE_SIDE for side in sides)
        if sides != usual and not (of_cubes and math.prod(sides) == chips):
            raise ValueError(
                f"{accelerator} does not come as {topology}; its {chips} chips are usually "
                f"{'x'.join(map(str, usual))}"
            )
    one_host = chips == 1 or (chips, per_chip) == (8, 1)
    return TpuBox(generation, sides, (sides[0], sides[1], 1) if one_host else (2, 2, 1))


def _chip_counts(generation: str, rank: int, most: int) -> list[int]:
    counts = [1] if generation in ("v5e", "v6e", "tpu7x") else []
    counts += [
        chips for chips in (4, 8, 16, 32) if (generation, chips) not in (("v2", 8), ("v3", 8))
    ]
    if rank == 3:
        return [*counts, *range(_CUBE_SIDE**3, most + 1, _CUBE_SIDE**3)]
    return [*counts, *(2**power for power in range(6, most.bit_length()))]


def _usual_sides(chips: int, rank: int) -> tuple[int, ...]:
    """The most compact box, which from 64 chips up is made of whole cubes."""
    if chips == 4:
        return (2, 2, 1)[:rank]
    unit = _CUBE_SIDE if rank == 3 and chips >= _CUBE_SIDE**3 else 1
    small = range(unit, math.isqrt(chips) + 1, unit)
    starts = [(a,) for a in small] if rank == 2 else [(a, b) for a in small for b in small]
    boxes = [(*start, chips // math.prod(start)) for start in starts]
    fitting = [box for box in boxes if math.prod(box) == chips and box[-1] % unit == 0]
    return min(fitting, key=sum)
