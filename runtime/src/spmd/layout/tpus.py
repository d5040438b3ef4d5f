"""The one table of TPUs: what each generation's chips are, and which slices they come in.

The operator, the CRD's rules and `spmdjob plan` read it too, so it needs only the standard library.
docs/gke.md lists its sources.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

CHIPS_PER_HOST = 4
# The large 3D slices are built from cubes of 4x4x4 chips.
CUBE_SIDE = 4
CUBE_CHIPS = CUBE_SIDE**3

Topology = tuple[int, ...]
Box = tuple[int, int, int]


@dataclass(frozen=True)
class NodeType:
    """How GKE sells a generation: its nodes' label, and the start of its machine types' names."""

    label: str
    machines: str


@dataclass(frozen=True)
class Generation:
    prefixes: tuple[str, ...]
    # The TPU runtime's name for the chip.
    kind: str
    gib_per_chip: int
    # The N of a name such as v4-N counts cores, two to a chip, or else chips.
    counted_per_chip: int
    devices_per_chip: int
    topologies: tuple[Topology, ...]
    # Beyond `topologies`, any block of whole cubes exists, up to this many chips.
    max_cube_chips: int = 0
    # Eight chips come as one host by default, or as two hosts of four.
    has_eight_chip_host: bool = False

    # The rest is about GKE. It does not offer a generation that has no `nodes`.
    nodes: NodeType | None = None
    single_host_nodes: NodeType | None = None
    sides_ascend: bool = False
    multislice: bool = True
    # libtpu wants the slice's hosts listed a second time, with ports.
    needs_ports: bool = False
    needs_placement_policy: bool = False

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
    def sizes(self) -> list[int]:
        """Every N that a name may have."""
        return [*self.listed_sizes, *range(self.cube_size, self.max_cube_size + 1, self.cube_size)]

    @property
    def sizes_text(self) -> str:
        listed = ", ".join(map(str, self.listed_sizes))
        if not self.max_cube_chips:
            return listed
        return f"{listed} and multiples of {self.cube_size} up to {self.max_cube_size}"

    def usual_slice(self, size: int) -> TpuSlice:
        """What the name with this N, one of `sizes`, stands for if nothing else is said."""
        chips = size // self.counted_per_chip
        listed = [sides for sides in self.topologies if math.prod(sides) == chips]
        one_host = chips < CHIPS_PER_HOST or (self.has_eight_chip_host and chips == 8)
        sides = listed[0] if listed else _nearest_to_a_cube(chips)
        return TpuSlice(self, sides, chips if one_host else CHIPS_PER_HOST)


_FLAT = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_V2_FLAT = ((2, 2), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_BELOW_A_CUBE = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))

GENERATIONS = (
    Generation(
        ("v2",),
        "TPU v2",
        gib_per_chip=16,
        counted_per_chip=2,
        devices_per_chip=2,
        topologies=_V2_FLAT,
    ),
    Generation(
        ("v3",),
        "TPU v3",
        gib_per_chip=32,
        counted_per_chip=2,
        devices_per_chip=2,
        topologies=(*_V2_FLAT, (16, 32), (32, 32)),
        nodes=NodeType("tpu-v3-slice", "ct3p-hightpu"),
        single_host_nodes=NodeType("tpu-v3-device", "ct3-hightpu"),
        multislice=False,
    ),
    Generation(
        ("v4",),
        "TPU v4",
        gib_per_chip=32,
        counted_per_chip=2,
        devices_per_chip=1,
        topologies=_BELOW_A_CUBE,
        max_cube_chips=4096,
        nodes=NodeType("tpu-v4-podslice", "ct4p-hightpu"),
    ),
    Generation(
        ("v5e", "v5litepod"),
        "TPU v5 lite",
        gib_per_chip=16,
        counted_per_chip=1,
        devices_per_chip=1,
        topologies=_FLAT,
        has_eight_chip_host=True,
        nodes=NodeType("tpu-v5-lite-podslice", "ct5lp-hightpu"),
    ),
    Generation(
        ("v5p",),
        "TPU v5",
        gib_per_chip=96,
        counted_per_chip=2,
        devices_per_chip=1,
        topologies=_BELOW_A_CUBE,
        max_cube_chips=8960,
        nodes=NodeType("tpu-v5p-slice", "ct5p-hightpu"),
        sides_ascend=True,
    ),
    Generation(
        ("v6e",),
        "TPU v6 lite",
        gib_per_chip=32,
        counted_per_chip=1,
        devices_per_chip=1,
        topologies=_FLAT,
        has_eight_chip_host=True,
        nodes=NodeType("tpu-v6e-slice", "ct6e-standard"),
    ),
    Generation(
        ("tpu7x",),
        "TPU7x",
        gib_per_chip=192,
        counted_per_chip=2,
        devices_per_chip=2,
        topologies=((1, 1, 1), *_BELOW_A_CUBE),
        max_cube_chips=9216,
        nodes=NodeType("tpu7x", "tpu7x-standard"),
        sides_ascend=True,
        needs_ports=True,
        needs_placement_policy=True,
    ),
)
BY_PREFIX = {prefix: generation for generation in GENERATIONS for prefix in generation.prefixes}


@dataclass(frozen=True)
class TpuSlice:
    generation: Generation
    topology: Topology
    chips_per_host: int

    @property
    def chips(self) -> int:
        return math.prod(self.topology)

    @property
    def runtime_name(self) -> str:
        """What libtpu and gcloud call the slice: v5litepod-16, and never v5e-16."""
        return f"{self.generation.prefixes[-1]}-{self.chips * self.generation.counted_per_chip}"

    @property
    def hosts(self) -> int:
        return self.chips // self.chips_per_host

    @property
    def devices_per_host(self) -> int:
        return self.chips_per_host * self.generation.devices_per_chip

    @property
    def sides(self) -> Box:
        """In chips, with a z of 1 for a flat slice."""
        x, y, z = (*self.topology, 1)[:3]
        return x, y, z

    @property
    def host_sides(self) -> Box:
        return self.sides if self.hosts == 1 else (2, 2, 1)

    @property
    def nodes(self) -> NodeType:
        special = self.generation.single_host_nodes if self.hosts == 1 else None
        nodes = special or self.generation.nodes
        if nodes is None:
            raise ValueError(f"GKE has no {self.generation.name}")
        return nodes

    def also_comes_as(self, sides: Topology) -> bool:
        """Only a slice of whole cubes has several shapes."""
        of_cubes = len(sides) == len(self.topology) == 3 and not any(s % CUBE_SIDE for s in sides)
        return sides == self.topology or (of_cubes and math.prod(sides) == self.chips)


def wraparound(kind: str, sides: Sequence[int]) -> tuple[bool, ...]:
    """Which sides of a slice close into a ring. `kind` is the runtime's name for the chip."""
    if re.search(r"v[23]\b", kind):
        return (False,) * len(sides)
    if re.search(r"lite|v\de\b", kind):
        return tuple(side == 16 for side in sides)
    return (all(side % 4 == 0 for side in sides),) * len(sides)


def topology_text(topology: Topology) -> str:
    return "x".join(map(str, topology))


def named_slice(name: str, topology: str | None = None) -> TpuSlice:
    """The slice that a name such as v5p-128 stands for, whether or not GKE offers it."""
    match = re.fullmatch(r"(\w+)-(\d+)", name)
    if not match or match[1] not in BY_PREFIX:
        raise ValueError(
            f"{name!r} is not a TPU; use a name like v5p-128, "
            f"of the generations {', '.join(generation.name for generation in GENERATIONS)}"
        )
    generation, size = BY_PREFIX[match[1]], int(match[2])
    if size not in generation.sizes:
        nearest = sorted(generation.sizes, key=lambda other: abs(other - size))[:2]
        names = " and ".join(f"{generation.name}-{other}" for other in sorted(nearest))
        raise ValueError(f"there is no {name}; the nearest are {names}")
    usual = generation.usual_slice(size)
    if topology is None:
        return usual
    sides = tuple(int(side) if side.isdecimal() else 0 for side in topology.split("x"))
    if not usual.also_comes_as(sides):
        raise ValueError(
            f"{name} does not come as {topology}; its {usual.chips} chips are usually "
            f"{topology_text(usual.topology)}"
        )
    return TpuSlice(generation, sides, usual.chips_per_host)


def _nearest_to_a_cube(chips: int) -> Topology:
    """Which is also xpk's default."""
    cubes = chips // CUBE_CHIPS
    blocks = [
        (a, b, cubes // (a * b))
        for a in range(1, math.isqrt(cubes) + 1)
        for b in range(a, math.isqrt(cubes // a) + 1)
        if cubes % (a * b) == 0
    ]
    return tuple(side * CUBE_SIDE for side in min(blocks, key=sum))
