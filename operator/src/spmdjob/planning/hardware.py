"""The chips, memory and GKE node pools that a job needs. docs/plan.md gives the sources."""

import re
from dataclasses import dataclass

from spmd.layout.tpus import TpuSlice, topology_text
from spmdjob.api.shape import Shape

# By the number of GPUs. Any other type or number is legal too, and gets no machine type.
_GPU_MACHINES = {
    "nvidia-l4": {count: f"g2-standard-{12 * count}" for count in (1, 2, 4, 8)},
    "nvidia-tesla-a100": {count: f"a2-highgpu-{count}g" for count in (1, 2, 4, 8)},
    "nvidia-h100-80gb": {8: "a3-highgpu-8g"},
    "nvidia-h100-mega-80gb": {8: "a3-megagpu-8g"},
    "nvidia-h200-141gb": {8: "a3-ultragpu-8g"},
    "nvidia-b200": {8: "a4-highgpu-8g"},
    "nvidia-gb200": {4: "a4x-highgpu-4g"},
}


@dataclass(frozen=True)
class NodePools:
    count: int
    nodes_each: int
    machine_type: str | None
    # Only a multi-host TPU pool is made with one.
    topology: str | None = None
    needs_placement_policy: bool = False


@dataclass(frozen=True)
class Hardware:
    """A CPU job has no chips, and any nodes will do for it."""

    chips: int | None = None
    gib_per_chip: int | None = None
    pools: NodePools | None = None


def hardware_for(shape: Shape) -> Hardware:
    if shape.tpu:
        return _tpus(shape, shape.tpu)
    if not shape.gpu:
        return Hardware()
    named = re.search(r"-(\d{1,4})gb$", shape.gpu)
    machine = _GPU_MACHINES.get(shape.gpu, {}).get(shape.devices_per_host)
    return Hardware(
        shape.chips, int(named[1]) if named else None, NodePools(1, shape.hosts, machine)
    )


def _tpus(shape: Shape, tpu: TpuSlice) -> Hardware:
    pools = NodePools(
        shape.slices,
        tpu.hosts,
        f"{tpu.nodes.machines}-{tpu.chips_per_host}t",
        topology_text(tpu.topology) if shape.multi_host_tpu else None,
        needs_placement_policy=shape.multi_host_tpu and tpu.generation.needs_placement_policy,
    )
    return Hardware(shape.chips, tpu.generation.gib_per_chip, pools)
