"""What a host's supervisor is started with, on any backend."""

from collections.abc import Mapping

from spmd.layout.axes import encode_axes
from spmd_supervisor.protocol.setup import Setup
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId, Shape
from spmdjob.api.spec import EnvVar
from spmdjob.errors import Invalid

ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}


def job_variables(job: SPMDJob, shape: Shape, host: HostId) -> dict[str, str]:
    """For the host's first process, on any hardware, at the job's full size."""
    varies = shape.islands or shape.elastic
    variables = {
        "SPMD_JOB": job.name,
        "SPMD_NUM_PROCESSES": shape.mesh_processes,
        "SPMD_PROCESS_ID": shape.process_id(host),
        "SPMD_NUM_SLICES": shape.slices,
        "SPMD_HOSTS_PER_SLICE": shape.hosts_per_slice,
        "SPMD_SLICE_ID": host.slice,
        "SPMD_HOST_ID": host.host,
        "SPMD_MESH": encode_axes(shape.mesh),
        "SPMD_SIZES": ",".join(map(str, shape.sizes)) if varies else None,
        # The one in the pod's name. SPMD_SLICE_ID counts only the members of an attempt.
        "SPMD_SLICE_NUMBER": host.slice if varies else None,
        "SPMD_ISLANDS": 1 if shape.islands else None,
        "SPMD_ENCRYPT_ISLANDS": 1 if job.spec.encrypt_islands else None,
        "SPMD_CHECKPOINT_DIR": job.spec.checkpoint_dir,
        "JAX_NUM_PROCESSES": shape.mesh_processes,
        "JAX_PROCESS_ID": shape.process_id(host),
        "JOB_COMPLETION_INDEX": shape.process_id(host),
    }
    return {name: str(value) for name, value in variables.items() if value is not None}


def values_without_a_cluster(declared: list[EnvVar], caller: Mapping[str, str]) -> dict[str, str]:
    """What would come from a Secret or the like comes from the caller's own variable."""
    values = {}
    for entry in declared:
        if entry.value_from is None:
            values[entry.name] = entry.value or ""
        elif entry.name in caller:
            values[entry.name] = caller[entry.name]
        elif not _is_optional(entry.value_from):
            raise Invalid(
                f"{entry.name} takes its value from the cluster; "
                f"to run here, set it yourself: export {entry.name}=..."
            )
    return values


def _is_optional(source: Mapping[str, object]) -> bool:
    return any(isinstance(ref, dict) and ref.get("optional") for ref in source.values())


def supervisor_setup(
    shape: Shape, injected: list[str], declared: list[EnvVar], *, env_from: bool = False
) -> Setup:
    return Setup(
        shape.devices_per_host,
        injected,
        [entry.name for entry in declared],
        [entry.name for entry in declared if entry.value_from is not None],
        env_from,
        processes=shape.processes_per_host,
        gpus=shape.gpu is not None,
    )
