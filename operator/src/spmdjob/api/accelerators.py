"""Which accelerators a manifest may name: of the table in `spmd.layout.tpus`, those that GKE has.

`rules.py` generates the CRD's checks from the same rows, with the same messages.
"""

import re
from dataclasses import replace

from spmd.layout import tpus
from spmd.layout.tpus import CHIPS_PER_HOST, CUBE_SIDE, Topology, TpuSlice, topology_text

CPU = "cpu"
# Any value of the node label gke-accelerator, since GKE adds types more often than we release.
GPU_PATTERN = "^nvidia-[a-z0-9]([-a-z0-9]*[a-z0-9])?$"

GENERATIONS = tuple(generation for generation in tpus.GENERATIONS if generation.nodes)
_PREFIXES = [prefix for generation in GENERATIONS for prefix in generation.prefixes]
TPU_NAME_PATTERN = f"^({'|'.join(_PREFIXES)})-([1-9][0-9]{{0,5}})$"
TOPOLOGY_PATTERN = "^[1-9][0-9]{0,3}(x[1-9][0-9]{0,3}){1,2}$"
KNOWN_NAMES = (
    f"use cpu, a GPU such as nvidia-l4, or a TPU such as v5e-16, from {', '.join(_PREFIXES)}"
)


def tpu_slice(name: str, topology: str | None, devices_per_host: int | None) -> TpuSlice:
    """The slice that a TPU name stands for. Raises ValueError if GKE has no such slice."""
    tpu = _usual_slice(name)
    if topology is not None:
        tpu = replace(tpu, topology=_checked_topology(name, tpu, topology))
    if devices_per_host == CHIPS_PER_HOST < tpu.chips_per_host:
        tpu = replace(tpu, chips_per_host=CHIPS_PER_HOST)
    return tpu


def _usual_slice(name: str) -> TpuSlice:
    match = re.fullmatch(TPU_NAME_PATTERN, name)
    if not match:
        raise ValueError(f"unknown accelerator {name}; {KNOWN_NAMES}")
    generation, size = tpus.BY_PREFIX[match[1]], int(match[2])
    if size not in generation.sizes:
        raise ValueError(f"there is no {name}; {generation.name} comes in {generation.sizes_text}")
    return generation.usual_slice(size)


def _checked_topology(name: str, usual: TpuSlice, text: str) -> Topology:
    sides, generation = tuple(map(int, text.split("x"))), usual.generation
    in_order = not generation.sides_ascend or list(sides) == sorted(sides)
    if sides == usual.topology or (usual.also_comes_as(sides) and in_order):
        return sides
    if usual.topology in generation.topologies:
        fix = f"use {topology_text(usual.topology)}, or leave topology out"
    else:
        order = "ascending " if generation.sides_ascend else ""
        fix = (
            f"use three {order}multiples of {CUBE_SIDE} that multiply to {usual.chips}, "
            f"such as {topology_text(usual.topology)}"
        )
    raise ValueError(f"topology {text} does not fit {name}, which has {usual.chips} chips; {fix}")
