"""What a job becomes on given machines: each one's launch, and the addresses in orders. No I/O."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from spmd.wording import count
from spmd_supervisor.host.occupancy import MARK_VARIABLE
from spmd_supervisor.joining.addresses import OF_THE_HOST, OF_THE_ISLAND
from spmd_supervisor.protocol import wire
from spmdjob.access import refusals
from spmdjob.api import accelerators
from spmdjob.api.base import Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId, Shape
from spmdjob.api.spec import Spec
from spmdjob.api.template import GRACE, MAX_GRACE_SECONDS, declared_env
from spmdjob.api.variables import job_variables, supervisor_setup, values_without_a_cluster
from spmdjob.decide.world import listed
from spmdjob.errors import Invalid
from spmdjob.pods.variables import bracketed
from spmdjob.ssh.hardware import hardware_variables
from spmdjob.ssh.naming.machine import Machine
from spmdjob.ssh.record import Record

_GRACE_SECONDS = 30
_MOST_PORTS = 16
_PORT_RANGE = re.compile(r"\s*(\d{1,5})(?:-(\d{1,5}))?\s*")


def read_ports(text: str, shape: Shape) -> list[int]:
    ports: list[int] = []
    for part in text.split(","):
        found = _PORT_RANGE.fullmatch(part)
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if not 1024 <= first <= last <= 65535:
            raise Invalid(
                f"--ports {text} cannot be read; give ports from 1024 to 65535, as in 8476 or "
                "8600-8607"
            )
        ports += range(first, last + 1)
    ports = list(dict.fromkeys(ports))[:_MOST_PORTS]
    if shape.islands and len(ports) < 2:
        raise Invalid(f"islands need two ports or more, as in --ports {ports[0]}-{ports[0] + 1}")
    return ports


def coordinator_ports(shape: Shape, ports: Sequence[int]) -> Sequence[int]:
    return ports[: len(ports) // 2] if shape.islands else ports


def door_ports(ports: Sequence[int]) -> Sequence[int]:
    return ports[len(ports) // 2 :]


def check_fit(job: SPMDJob, machines: Sequence[Machine]) -> None:
    spec, shape = job.spec, job.spec.shape
    refusals.refuse_stored_code(job)
    groups = [list(group) for _, group in itertools.groupby(machines, lambda one: one.tpu_vm)]
    vms = groups if machines[0].tpu_vm and shape.tpu else []
    for first, *_ in vms:
        if first.accelerator and not _is_of_type(spec, first.accelerator):
            raise Invalid(
                f"the TPU VM {first.tpu_vm} is a {first.accelerator}, and {job.name} asks for "
                f"{spec.accelerator}; use --set accelerator={first.accelerator}"
            )
    if vms and len(vms) != shape.slices:
        raise Invalid(
            f"{job.name} has {count(shape.slices, 'slice')}, and --tpu-vm names "
            f"{count(len(vms), 'VM')}; name one for each slice, or use --set slices={len(vms)}"
        )
    if len(machines) != shape.hosts:
        names = listed([machine.name for machine in machines[:3]], len(machines))
        raise Invalid(
            f"{job.name} has {count(shape.hosts, 'host')}, and {count(len(machines), 'machine')} "
            f"{'is' if len(machines) == 1 else 'are'} named ({names}); "
            f"{_how_to_fit(shape, len(machines))}"
        )


def _is_of_type(spec: Spec, name: str) -> bool:
    try:
        theirs = accelerators.tpu_slice(name, None, None)
    except ValueError:
        raise Invalid(f"spmdjob cannot run on a {name}; {accelerators.KNOWN_NAMES}") from None
    return spec.shape.tpu is not None and theirs.runtime_name == spec.shape.tpu.runtime_name


def _how_to_fit(shape: Shape, machines: int) -> str:
    fix = f"name {shape.hosts}"
    if shape.tpu is None and machines % shape.slices == 0:
        return f"{fix}, or use --set hosts={machines // shape.slices}"
    if machines % shape.hosts_per_slice == 0:
        islands = " --set islands=true" * (shape.hosts_per_slice == 1 and not shape.islands)
        return f"{fix}, or use --set slices={machines // shape.hosts_per_slice}{islands}"
    return fix


def checkpoint_advice(job: SPMDJob) -> str | None:
    """Only advice, since the machines may share their home folder."""
    folder = job.spec.checkpoint_dir
    if not folder or folder.startswith("/") or "://" in folder or job.spec.shape.hosts == 1:
        return None
    return (
        f"checkpointDir {folder} is on each machine's own disk, unless they share their home "
        "folder; name a bucket or a shared folder with --set checkpointDir=..."
    )


def users_variables(job: SPMDJob, caller: Mapping[str, str]) -> dict[str, str]:
    return values_without_a_cluster(declared_env(job.spec), caller)


def device_kind(shape: Shape, users: Mapping[str, str]) -> str | None:
    if users.get("JAX_PLATFORMS") == "cpu" or users.get("PJRT_DEVICE") == "CPU":
        return None
    return "tpu" if shape.tpu else "gpu" if shape.gpu else None


def grace_seconds(spec: Spec) -> float:
    stated = ((spec.template or {}).get("spec") or {}).get(GRACE)
    return min(stated, MAX_GRACE_SECONDS) if isinstance(stated, int | float) else _GRACE_SECONDS


def launches(record: Record, users: Mapping[str, str], common: Json) -> list[Json]:
    """What each host keeps, and starts its supervisor from. No later request carries a command."""
    job, shape, addresses = record.job, record.job.spec.shape, record.addresses
    near = dict(zip(shape.host_ids(), addresses.near, strict=True))

    def launch(index: int, host: HostId) -> Json:
        injected = job_variables(job, shape, host) | hardware_variables(job.spec, host, near)
        injected |= {"SPMD_NODE": record.machines[index], OF_THE_HOST: near[host]}
        if shape.islands:
            injected[OF_THE_ISLAND] = addresses.far[index]
        return common | {
            "uid": job.uid,
            "secret": record.secret,
            "command": job.spec.command,
            "setup": supervisor_setup(shape, list(injected), declared_env(job.spec)).to_json(),
            "env": {**injected, **users, MARK_VARIABLE: f"{job.uid}-{index}"},
        }

    return list(itertools.starmap(launch, enumerate(near)))


def addressed(order: wire.Order, first_slice: int, record: Record) -> wire.Order:
    """Ports go round with the attempts, so that a process left from an old one cannot join."""
    shape, addresses = record.job.spec.shape, record.addresses

    def place(of: Sequence[str], slice_id: int, ports: Sequence[int], attempt: int) -> str:
        return f"{bracketed(of[slice_id * shape.hosts_per_slice])}:{ports[attempt % len(ports)]}"

    if roster := order.roster:
        doors = door_ports(record.ports)
        seats = (
            replace(seat, door=place(addresses.far, seat.island, doors, seat.attempt))
            for seat in roster.seats
        )
        order = replace(order, roster=replace(roster, seats=tuple(seats)))
    if order.action != wire.RUN:
        return order
    ports = coordinator_ports(shape, record.ports)
    return replace(
        order,
        coordinator=place(addresses.near, first_slice, ports, order.attempt),
        next_coordinator=place(addresses.near, first_slice, ports, order.attempt + 1),
    )
