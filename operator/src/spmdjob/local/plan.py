"""What a job becomes on one machine: its shape and each host's environment. No I/O."""

import math
from collections.abc import Mapping
from dataclasses import replace

from spmd.bridge import setting
from spmd.layout.axes import FILL, Axis, fit_axes
from spmd_supervisor.protocol.setup import Setup
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId, Shape
from spmdjob.api.template import declared_env
from spmdjob.api.variables import (
    ON_THE_CPU,
    job_variables,
    supervisor_setup,
    values_without_a_cluster,
)
from spmdjob.errors import Invalid

_MOST_HOSTS = 32
_BYTES_PER_HOST = 2**30
# Each virtual device is a thread, and a collective needs them all at once.
_MOST_DEVICES_IN_A_PROCESS = 64
# What would make a process look for a TPU. These are dropped even from the manifest's env.
_FOREIGN = ("TPU_", "MEGASCALE_", "PJRT_DEVICE", "JAX_PLATFORM")
# What the caller may have from some other job.
_STALE = ("SPMD_", "JAX_COORDINATOR_", "JAX_LOCAL_DEVICE_IDS", "JAX_NUM_CPU_DEVICES", "CPU_NUM_")


class CannotRunLocally(Invalid):
    pass


def most_hosts(memory_bytes: int) -> int:
    """A process that has loaded a framework and compiled something takes about a gigabyte."""
    return max(4, min(_MOST_HOSTS, memory_bytes // _BYTES_PER_HOST))


def local_shape(
    shape: Shape, *, hosts: int | None, slices: int | None, limit: int, one_process: bool = False
) -> Shape:
    """The same hosts with virtual CPU devices, or as many as were asked for."""
    local = replace(
        shape,
        tpu=None,
        gpu=None,
        hosts_per_slice=hosts or shape.hosts_per_slice,
        slices=slices or shape.slices,
        min_slices=shape.min_slices and min(shape.min_slices, slices or shape.slices),
    )
    if one_process:
        local = _folded(local)
    if local.processes > limit:
        each = local.processes_per_host
        fix = "--hosts 2" if 2 * local.slices * each <= limit else "--hosts 1 --slices 1"
        size = f"{local.hosts} hosts" if each == 1 else f"{local.processes} processes"
        raise CannotRunLocally(
            f"the job has {size}, and this machine can run {limit}; "
            f"shrink it with {fix} (--hosts counts within a slice)"
        )
    try:
        fit_axes(local.mesh, local.mesh_devices, local.mesh_slices)
    except ValueError:
        return replace(
            local, mesh=_refit(local.mesh, local.mesh_devices, FILL if local.min_slices else None)
        )
    return local


def _folded(shape: Shape) -> Shape:
    """All the devices in one process, which takes the least memory and needs no bridge."""
    if shape.devices > _MOST_DEVICES_IN_A_PROCESS:
        raise CannotRunLocally(
            f"the job has {shape.devices} devices, and one process can hold "
            f"{_MOST_DEVICES_IN_A_PROCESS}; shrink it with --hosts 2 --slices 1"
        )
    mesh = tuple(Axis(axis.name, axis.size) for axis in shape.mesh)
    return Shape(slices=1, hosts_per_slice=1, devices_per_host=shape.devices, mesh=mesh)


def _refit(mesh: tuple[Axis, ...], devices: int, rest: int | None) -> tuple[Axis, ...]:
    """Keep every axis, and as much of the inner ones as fits, since models constrain those most.

    `rest` is the size to give the axis that takes what the others leave, if not the exact one.
    """
    filling = next((axis for axis in mesh if axis.size == FILL), mesh[0])
    sizes = {}
    for axis in reversed(mesh):
        if axis is not filling:
            sizes[axis.name] = math.gcd(axis.size, devices)
            devices //= sizes[axis.name]
    return tuple(Axis(axis.name, sizes.get(axis.name, rest or devices)) for axis in mesh)


def host_setup(
    job: SPMDJob, shape: Shape, host: HostId, caller: Mapping[str, str]
) -> tuple[Setup, dict[str, str]]:
    """The supervisor's first argument, and its environment."""
    injected = job_variables(job, shape, host) | ON_THE_CPU
    env = {k: v for k, v in caller.items() if not k.startswith(_FOREIGN + _STALE)} | injected
    if shape.mesh_processes > 1:
        env[setting.VARIABLE] = _bridge_setting(job, shape).encode()
    declared = [e for e in declared_env(job.spec) if not e.name.startswith(_FOREIGN)]
    env |= values_without_a_cluster(declared, caller)
    return supervisor_setup(shape, list(injected), declared), env


def _bridge_setting(job: SPMDJob, shape: Shape) -> setting.Setting:
    """Only a script that turns on PyTorch/XLA's SPMD mode reads it."""
    return setting.Setting(
        job.spec.accelerator if job.spec.shape.tpu else None,
        job.spec.topology,
        shape.mesh_slices,
        shape.processes // shape.slices,
        shape.devices_per_host // shape.processes_per_host,
        shape.processes_per_host,
    )
