"""The devices of TPU slices, computed from the table, so that a layout needs no libtpu.

`make test-libtpu` holds them against libtpu's own.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import ClassVar

from spmd.layout.tpus import Box, TpuSlice

# With several slices, the first one's ids start here, the second one's at twice this, and so on.
_IDS_PER_SLICE = 100_000


@dataclass(frozen=True)
class Device:
    """Its fields are spelt as JAX's are, so it can stand in a `Mesh`. Nothing compiles for it."""

    platform: ClassVar[str] = "tpu"

    id: int
    device_kind: str
    # Of its chip, in its slice.
    coords: Box
    core_on_chip: int
    # Its host, counted over all slices. Real hardware may number the hosts in another order.
    process_index: int
    slice_index: int
    # Its share of the chip's nominal memory. A program may use a little less.
    memory_bytes: int


def computed_devices(tpu: TpuSlice, slices: int = 1) -> list[Device]:
    """Host by host, as `jax.devices()` lists them. Ids and hosts count along x, then y, then z."""
    generation = tpu.generation
    memory = generation.gib_per_chip * 2**30 // generation.devices_per_chip
    (wide, deep, tall), (host_wide, host_deep, _) = tpu.sides, tpu.host_sides
    hosts_in_row, rows = wide // host_wide, deep // host_deep
    devices = []
    for slice_index in range(slices):
        first_id = _IDS_PER_SLICE * (slice_index + 1) if slices > 1 else 0
        places = itertools.product(*map(range, (tall, deep, wide, generation.devices_per_chip)))
        for number, (z, y, x, core) in enumerate(places, first_id):
            host = (z * rows + y // host_deep) * hosts_in_row + x // host_wide
            process = slice_index * tpu.hosts + host
            devices.append(
                Device(number, generation.kind, (x, y, z), core, process, slice_index, memory)
            )
    return sorted(devices, key=lambda device: device.process_index)
