"""Where this process's peers are, from what its launcher left in the environment."""

from __future__ import annotations

import re
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from spmd_supervisor.joining import jax_start, seats

# The port that JAX itself picks on TPU, so firewall rules written for JAX still hold.
_TPU_PORT = 8482
_METADATA_SECONDS = 30

Environ = Mapping[str, str]


@dataclass(frozen=True)
class Rendezvous:
    """A job of `processes` processes, of which number 0 listens at `coordinator`.

    `process_id` only orders the rendezvous. On TPU the runtime numbers processes by the hardware.
    """

    coordinator: str
    processes: int
    process_id: int
    local_devices: tuple[int, ...] | None = None

    @property
    def is_loopback(self) -> bool:
        return jax_start.is_loopback(self.coordinator)

    @property
    def seat(self) -> seats.Seat:
        return seats.numbered(self.process_id, self.processes)


def find_rendezvous(environ: Environ, *, on_tpu: bool) -> Rendezvous | None:
    """The first launcher that left its marks decides. None means that this process is alone."""
    if "SPMD_NUM_PROCESSES" in environ:
        found = _stated(environ, "SPMD_COORDINATOR", "SPMD_NUM_PROCESSES", "SPMD_PROCESS_ID")
    elif "JAX_NUM_PROCESSES" in environ:
        found = _stated(environ, "JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
    elif "OMPI_COMM_WORLD_SIZE" in environ:
        found = _open_mpi(environ)
    elif "SLURM_STEP_NODELIST" in environ:
        found = _slurm(environ)
    else:
        found = _tpu(environ, on_tpu)
    if found is not None and found.process_id >= found.processes:
        raise ValueError(
            f"this is process {found.process_id} of {found.processes}; "
            f"the launcher must number processes from 0 to {found.processes - 1}"
        )
    return found


def _stated(environ: Environ, address: str, count: str, index: str) -> Rendezvous | None:
    processes = _number(environ, count)
    if processes == 1:
        return None
    if not re.fullmatch(r".+:\d+", environ.get(address, "")):
        raise ValueError(
            f"{count} is {processes}, but {address} is {_shown(environ, address)}; "
            "set it to the host:port of process 0"
        )
    return Rendezvous(environ[address], processes, _number(environ, index))


def _open_mpi(environ: Environ) -> Rendezvous | None:
    job = _stated(
        environ, "JAX_COORDINATOR_ADDRESS", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"
    )
    if job is None:
        return None
    here = _number(environ, "OMPI_COMM_WORLD_LOCAL_SIZE", 1)
    devices = _share_of_gpus(environ, here, _number(environ, "OMPI_COMM_WORLD_LOCAL_RANK", 0))
    return Rendezvous(job.coordinator, job.processes, job.process_id, devices)


def _slurm(environ: Environ) -> Rendezvous | None:
    count = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in environ else "SLURM_NTASKS"
    processes = _number(environ, count)
    if processes == 1:
        return None
    # "gpu[007-009,012],cpu1" begins with gpu007.
    nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environ["SLURM_STEP_NODELIST"])
    # Calls of srun that share a node need different ports, above Linux's ephemeral ones.
    salt = _number(environ, "SLURM_JOB_ID") + 61 * _number(environ, "SLURM_STEP_ID", 0)
    coordinator = _coordinator(environ, nodes.split(",")[0], 61440 + salt % 4096)
    devices = _share_of_gpus(environ, _tasks_here(environ), _number(environ, "SLURM_LOCALID", 0))
    return Rendezvous(coordinator, processes, _number(environ, "SLURM_PROCID"), devices)


def _tasks_here(environ: Environ) -> int:
    """Slurm writes 2, 2, 2, 1 as "2(x3),1"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    return tasks[_number(environ, "SLURM_NODEID", 0)] if tasks else 1


def _share_of_gpus(environ: Environ, processes: int, index: int) -> tuple[int, ...] | None:
    """Divide a host's GPUs among its processes. None leaves the process all that it can see."""
    if processes == 1 or "JAX_LOCAL_DEVICE_IDS" in environ:
        return None
    visible = environ.get("CUDA_VISIBLE_DEVICES") or environ.get("ROCR_VISIBLE_DEVICES")
    if not visible:
        return (index,)
    each, left_over = divmod(len(visible.split(",")), processes)
    if not each or left_over or "SLURM_GPUS_PER_TASK" in environ:
        return None  # The launcher has already bound each process to GPUs of its own.
    return tuple(range(index * each, (index + 1) * each))


def _tpu(environ: Environ, on_tpu: bool) -> Rendezvous | None:
    if environ.get("TPU_PROCESS_BOUNDS") == "1,1,1" and "MEGASCALE_NUM_SLICES" not in environ:
        return None  # The user has cut this host off from its slice.
    if not _tpu_hosts(environ) and on_tpu and "TPU_SKIP_MDS_QUERY" not in environ:
        environ = {**_tpu_vm_variables(_metadata_reader(environ)), **environ}
    hosts = _tpu_hosts(environ)
    slices = _number(environ, "MEGASCALE_NUM_SLICES", 1)
    if len(hosts) * slices <= 1:
        return None
    first, process_id = hosts[0], _number(environ, "TPU_WORKER_ID")
    if slices > 1:
        first = environ.get("MEGASCALE_COORDINATOR_ADDRESS", "")
        process_id += _number(environ, "MEGASCALE_SLICE_ID") * len(hosts)
        if not first:
            raise ValueError(
                f"MEGASCALE_NUM_SLICES is {slices}, but MEGASCALE_COORDINATOR_ADDRESS is not set; "
                "set it to the first host of slice 0"
            )
    coordinator = _coordinator(environ, first.partition(":")[0], _TPU_PORT)
    return Rendezvous(coordinator, len(hosts) * slices, process_id)


def _tpu_hosts(environ: Environ) -> list[str]:
    hosts = environ.get("TPU_PROCESS_ADDRESSES") or environ.get("TPU_WORKER_HOSTNAMES")
    return hosts.split(",") if hosts else []


def _tpu_vm_variables(attribute: Callable[[str], str]) -> dict[str, str]:
    """What GKE would have set, from a TPU VM's instance attributes."""
    variables = dict(re.findall(r"^(MEGASCALE_\w+): *'?([^'\n]+)", attribute("tpu-env"), re.M))
    # An endpoint is a host name or, on older VMs, name:id:address.
    endpoints = attribute("worker-network-endpoints").split(",")
    variables["TPU_WORKER_HOSTNAMES"] = ",".join(entry.rpartition(":")[2] for entry in endpoints)
    variables["TPU_WORKER_ID"] = attribute("agent-worker-number")
    return variables


def _metadata_reader(environ: Environ) -> Callable[[str], str]:
    server = environ.get("GCE_METADATA_IP", "metadata.google.internal")
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def attribute(name: str) -> str:
        request = urllib.request.Request(
            f"http://{server}/computeMetadata/v1/instance/attributes/{name}",
            headers={"Metadata-Flavor": "Google"},
        )
        try:
            with without_proxies.open(request, timeout=_METADATA_SECONDS) as response:
                return str(response.read().decode().strip())
        except OSError as error:
            raise RuntimeError(
                f"this host has a TPU, but {server} did not give its {name} ({error}); set "
                "TPU_WORKER_HOSTNAMES and TPU_WORKER_ID, or TPU_SKIP_MDS_QUERY=1 for a single host"
            ) from error

    return attribute


def _coordinator(environ: Environ, host: str, port: int) -> str:
    port = _number(environ, "JAX_COORDINATOR_PORT", port)
    return environ.get("JAX_COORDINATOR_ADDRESS") or f"{host}:{port}"


def _number(environ: Environ, name: str, default: int | None = None) -> int:
    if default is not None and name not in environ:
        return default
    if not environ.get(name, "").isdecimal():
        raise ValueError(f"{name} is {_shown(environ, name)}; set it to a whole number")
    return int(environ[name])


def _shown(environ: Environ, name: str) -> str:
    return repr(environ[name]) if name in environ else "not set"
