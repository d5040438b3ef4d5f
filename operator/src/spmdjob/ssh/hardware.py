"""What a host is told of its hardware on a bare machine. No I/O.

The supervisor turns metadata queries off, so libtpu and torch_xla know only what is said here: what
a pod is given, and what its GKE node would add. docs/gke.md gives the sources.
"""

from collections.abc import Iterable, Mapping

from spmd.layout.tpus import TpuSlice, topology_text, wraparound
from spmdjob.api.shape import HostId
from spmdjob.api.spec import Spec
from spmdjob.pods import variables

_ALONE = {"TPU_WORKER_ID": "0", "TPU_WORKER_HOSTNAMES": "localhost"}
_RESILIENT_GENERATIONS = ("v4", "v5p")


def hardware_variables(spec: Spec, host: HostId, addresses: Mapping[HostId, str]) -> dict[str, str]:
    """`addresses` has each host's address within its own world."""

    def name_of(other: HostId) -> str:
        return variables.bracketed(addresses[other])

    shape = spec.shape
    return (
        (_of_the_node(shape.tpu) if shape.tpu else {})
        | variables.hardware_variables(name_of, shape, host)
        | variables.host_lists(name_of, shape, host.slice)
    )


def _of_the_node(tpu: TpuSlice) -> dict[str, str]:
    generation = tpu.generation
    wraps = wraparound(generation.kind, tpu.sides)
    hosts = (side // part for side, part in zip(tpu.sides, tpu.host_sides, strict=True))
    # The node sets each of these under two names, and which one libtpu reads is not public.
    twice = {
        ("TPU_CHIPS_PER_HOST_BOUNDS", "CHIPS_PER_HOST_BOUNDS"): _listed(tpu.host_sides),
        ("TPU_HOST_BOUNDS", "HOST_BOUNDS"): _listed(hosts),
        ("TPU_TOPOLOGY_WRAP", "WRAP"): _listed(wraps),
        ("TPU_TOPOLOGY_ALT", "ALT"): "false",
    }
    is_resilient = generation.name in _RESILIENT_GENERATIONS and all(wraps)
    return {
        "TPU_ACCELERATOR_TYPE": tpu.runtime_name,
        "TPU_TOPOLOGY": topology_text(tpu.topology),
        **{name: value for names, value in twice.items() for name in names},
        **({"ENABLE_ICI_RESILIENCY": "true"} if is_resilient else {}),
        **(_ALONE if tpu.hosts == 1 else {}),
    }


def _listed(values: Iterable[int]) -> str:
    return ",".join(map(str, values)).lower()
