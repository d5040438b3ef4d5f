"""The TPUs that GKE offers: their names, topologies and node labels.

`rules.py` generates the CRD's checks from this table. docs/gke.md lists its sources.
"""

import math
import re
from dataclasses import dataclass

CPU = "cpu"
# Any value of the node label gke-accelerator, since GKE adds types more often than we release.
GPU_PATTERN = "^nvidia-[a-z0-9]([-a-z0-9]*[a-z0-9])?$"
CHIPS_PER_HOST = 4
# The large 3D slices are built from cubes of 4x4x4 chips.
CUBE_SIDE = 4
CUBE_CHIPS = CUBE_SIDE**3

Topology = tuple[int, ...]


@dataclass(frozen=True)
class Generation:
    prefixes: tuple[str, ...]
    node_label: str
    # The N of a name such as v4-N counts cores, two to a chip, or else chips.
    counted_per_chip: int
    devices_per_chip: int
    topologies: tuple[Topology, ...]
    # Beyond `topologies`, any block of whole cubes exists, up to this many chips.
    max_cube_chips: int = 0
    sides_ascend: bool = False
    single_host_label: str | None = None
    # Eight chips come as one host by default, or as two hosts of four.
    has_eight_chip_host: bool = False
    multislice: bool = True
    # libtpu wants the slice's hosts listed a second time, with ports.
    needs_ports: bool = False

    @property
    def name(self) -> str:
        return self.prefixes[0]

    @property
    def listed_sizes(self) -> list[int]:
        return [math.prod(sides) * self.counted_per_chip for sides in self.topologies]

    @property
    def cube_size(self) -> int:
        return CUBE_CHIPS * self.counted_per_chip

    @property
    def max_cube_size(self) -> int:
        return self.max_cube_chips * self.counted_per_chip

    @property
    def sizes_text(self) -> str:
        listed = ", ".join(map(str, self.listed_sizes))
        if not self.max_cube_chips:
            return listed
        return f"{listed} and multiples of {self.cube_size} up to {self.max_cube_size}"


_FLAT = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_BELOW_A_CUBE = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))

GENERATIONS = (
    Generation(
        ("v3",),
        "tpu-v3-slice",
        counted_per_chip=2,
        devices_per_chip=2,
        topologies=((2, 2), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16), (16, 32), (32, 32)),
        single_host_label="tpu-v3-device",
        multislice=False,
    ),
    Generation(
        ("v4",),
        "tpu-v4-podslice",
        counted_per_chip=2,
        devices_per_chip=1,
        topologies=_BELOW_A_CUBE,
        max_cube_chips=4096,
    ),
    Generation(
        ("v5e", "v5litepod"),
        "tpu-v5-lite-podslice",
        counted_per_chip=1,
        devices_per_chip=1,
        topologies=_FLAT,
        has_eight_chip_host=True,
    ),
    Generation(
        ("v5p",),
        "tpu-v5p-slice",
        counted_per_chip=2,
        devices_per_chip=1,
        topologies=_BELOW_A_CUBE,
        max_cube_chips=8960,
        sides_ascend=True,
    ),
    Generation(
        ("v6e",),
        "tpu-v6e-slice",
        counted_per_chip=1,
        devices_per_chip=1,
        topologies=_FLAT,
        has_eight_chip_host=True,
    ),
    Generation(
        ("tpu7x",),
        "tpu7x",
        counted_per_chip=2,
        devices_per_chip=2,
        topologies=((1, 1, 1), *_BELOW_A_CUBE),
        max_cube_chips=9216,
        needs_ports=True,
        sides_ascend=True,
    ),
)

_BY_PREFIX = {prefix: generation for generation in GENERATIONS for prefix in generation.prefixes}
TPU_NAME_PATTERN = f"^({'|'.join(_BY_PREFIX)})-([1-9][0-9]{{0,5}})$"
TOPOLOGY_PATTERN = "^[1-9][0-9]{0,3}(x[1-9][0-9]{0,3}){1,2}$"
KNOWN_NAMES = (
    f"use cpu, a GPU such as nvidia-l4, or a TPU such as v5e-16, from {', '.join(_BY_PREFIX)}"
)


@dataclass(frozen=True)
class TpuSlice:
    generation: Generation
    topology: Topology
    chips_per_host: int

    @property
    def hosts(self) -> int:
        return math.prod(self.topology) // self.chips_per_host

    @property
    def devices_per_host(self) -> int:
        return self.chips_per_host * self.generation.devices_per_chip

    @property
    def node_label(self) -> str:
        special = self.generation.single_host_label if self.hosts == 1 else None
        return special or self.generation.node_label


def topology_text(topology: Topology) -> str:
    return "x".join(map(str, topology))


def tpu_slice(name: str, topology: str | None, devices_per_host: int | None) -> TpuSlice:
    """The slice that a TPU name stands for. Raises ValueError if GKE has no such slice."""
    generation, chips = _parse_name(name)
    sides = _usual_topology(generation, chips)
    if topology is not None:
        sides = _checked_topology(name, generation, sides, topology)
    one_big_host = generation.has_eight_chip_host and chips == 8 and devices_per_host != 4
    return TpuSlice(generation, sides, chips if one_big_host else min(chips, CHIPS_PER_HOST))


def _parse_name(name: str) -> tuple[Generation, int]:
    match = re.fullmatch(TPU_NAME_PATTERN, name)
    if not match:
        raise ValueError(f"unknown accelerator {name}; {KNOWN_NAMES}")
    generation, size = _BY_PREFIX[match[1]], int(match[2])
    whole_cubes = size % generation.cube_size == 0 and size <= generation.max_cube_size
    if size not in generation.listed_sizes and not whole_cubes:
        raise ValueError(f"there is no {name}; {generation.name} comes in {generation.sizes_text}")
    return generation, size // generation.counted_per_chip


def _usual_topology(generation: Generation, chips: int) -> Topology:
    """The listed shape, or else the block nearest to a cube, which is also xpk's default."""
    for sides in generation.topologies:
        if math.prod(sides) == chips:
            return sides
    cubes = chips // CUBE_CHIPS
    blocks = [
        (a, b, cubes // (a * b))
        for a in range(1, math.isqrt(cubes) + 1)
        for b in range(a, math.isqrt(cubes // a) + 1)
        if cubes % (a * b) == 0
    ]
    return tuple(side * CUBE_SIDE for side in min(blocks, key=sum))


def _checked_topology(name: str, generation: Generation, usual: Topology, text: str) -> Topology:
    sides = tuple(map(int, text.split("x")))
    chips = math.prod(usual)
    if usual in generation.topologies:
        fits = sides == usual
        fix = f"use {topology_text(usual)}, or leave topology out"
    else:
        fits = (
            len(sides) == 3
            and math.prod(sides) == chips
            and all(side % CUBE_SIDE == 0 for side in sides)
            and (not generation.sides_ascend or list(sides) == sorted(sides))
        )
        order = "ascending " if generation.sides_ascend else ""
        fix = (
            f"use three {order}multiples of {CUBE_SIDE} that multiply to {chips}, "
            f"such as {topology_text(usual)}"
        )
    if not fits:
        raise ValueError(f"topology {text} does not fit {name}, which has {chips} chips; {fix}")
    return sides
