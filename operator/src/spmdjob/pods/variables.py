"""The variables that tell a host where its peers are. docs/gke.md gives the TPU ones' sources."""

from collections.abc import Callable

from spmdjob.api.shape import FIRST_HOST, TPU_PORT, HostId, Shape
from spmdjob.api.variables import ON_THE_CPU
from spmdjob.pods.dns import Dns

TPU_METRICS_PORT = 8431
MEGASCALE_PORT = 8080
_FIRST_COORDINATOR_PORT = 8600
_FIRST_DOOR_PORT = 8700
_PORTS = 100


def coordinator(dns: Dns, first: HostId, attempt: int) -> str:
    """The port changes with the attempt, so that a process left from an old one cannot join."""
    return f"{dns.name(first)}:{_FIRST_COORDINATOR_PORT + attempt % _PORTS}"


def door(address: str, attempt: int) -> str:
    """Where an island listens for the others. It is no name, since a cache may hold an old one."""
    return f"{bracketed(address)}:{_FIRST_DOOR_PORT + attempt % _PORTS}"


def bracketed(address: str) -> str:
    """The address as it is written where a port may follow."""
    return f"[{address}]" if ":" in address else address


def hardware_variables(
    name_of: Callable[[HostId], str], shape: Shape, host: HostId
) -> dict[str, str]:
    """A GKE node sets the topology and bounds itself, and all that a single-host slice needs."""
    if shape.tpu is None:
        return {} if shape.gpu else ON_THE_CPU
    needs_ports = shape.tpu.generation.needs_ports
    variables = {"PJRT_DEVICE": "TPU"}
    if shape.multi_host_tpu:
        variables["TPU_WORKER_ID"] = str(host.host)
        if needs_ports:
            variables["TPU_PROCESS_PORT"] = str(TPU_PORT)
    if shape.mesh_slices > 1:
        port = f":{MEGASCALE_PORT}" if needs_ports else ""
        variables |= {
            "MEGASCALE_NUM_SLICES": str(shape.slices),
            "MEGASCALE_SLICE_ID": str(host.slice),
            "MEGASCALE_COORDINATOR_ADDRESS": name_of(FIRST_HOST) + port,
            "MEGASCALE_PORT": str(MEGASCALE_PORT),
        }
    return variables


def host_lists(name_of: Callable[[HostId], str], shape: Shape, slice_id: int) -> dict[str, str]:
    return {
        name: ",".join(name_of(host) + suffix for host in shape.slice_host_ids(slice_id))
        for name, suffix in shape.host_lists.items()
    }
