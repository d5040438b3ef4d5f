"""The variables that tell each host who it is. docs/gke.md gives the TPU ones' sources."""

from spmd.axes import encode_axes
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import FIRST_HOST, TPU_PORT, HostId, Shape

TPU_METRICS_PORT = 8431
MEGASCALE_PORT = 8080
_FIRST_COORDINATOR_PORT = 8600
_COORDINATOR_PORTS = 100


def coordinator(job_name: str, attempt: int) -> str:
    """The port changes with the attempt, so that a process left from an old one cannot join."""
    port = _FIRST_COORDINATOR_PORT + attempt % _COORDINATOR_PORTS
    return f"{FIRST_HOST.dns_name(job_name)}:{port}"


def job_variables(job: SPMDJob, shape: Shape, host: HostId) -> dict[str, str]:
    """Those that hold for every attempt, on any hardware, for the host's first process."""
    variables = {
        "SPMD_JOB": job.name,
        "SPMD_NUM_PROCESSES": shape.processes,
        "SPMD_PROCESS_ID": shape.process_id(host),
        "SPMD_NUM_SLICES": shape.slices,
        "SPMD_SLICE_ID": host.slice,
        "SPMD_HOST_ID": host.host,
        "SPMD_MESH": encode_axes(shape.mesh),
        "SPMD_CHECKPOINT_DIR": job.spec.checkpoint_dir,
        "JAX_NUM_PROCESSES": shape.processes,
        "JAX_PROCESS_ID": shape.process_id(host),
        "JOB_COMPLETION_INDEX": shape.process_id(host),
    }
    return {name: str(value) for name, value in variables.items() if value is not None}


def hardware_variables(job_name: str, shape: Shape, host: HostId) -> dict[str, str]:
    """The node sets the topology and bounds itself, and all that a single-host slice needs."""
    if shape.tpu is None:
        return {} if shape.gpu else {"JAX_PLATFORMS": "cpu"}
    needs_ports = shape.tpu.generation.needs_ports
    variables = {"PJRT_DEVICE": "TPU"}
    if shape.multi_host_tpu:
        variables["TPU_WORKER_ID"] = str(host.host)
        if needs_ports:
            variables["TPU_PROCESS_PORT"] = str(TPU_PORT)
    if shape.slices > 1:
        port = f":{MEGASCALE_PORT}" if needs_ports else ""
        variables |= {
            "MEGASCALE_NUM_SLICES": str(shape.slices),
            "MEGASCALE_SLICE_ID": str(host.slice),
            "MEGASCALE_COORDINATOR_ADDRESS": FIRST_HOST.dns_name(job_name) + port,
            "MEGASCALE_PORT": str(MEGASCALE_PORT),
        }
    return variables


def host_lists(job_name: str, shape: Shape, slice_id: int) -> dict[str, str]:
    return {
        name: ",".join(host.dns_name(job_name) + suffix for host in shape.slice_host_ids(slice_id))
        for name, suffix in shape.host_lists.items()
    }
