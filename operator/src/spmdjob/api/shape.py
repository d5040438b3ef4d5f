"""How many slices, hosts and devices a job has, and what each host is called."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from spmd.layout.axes import Axis, fitting_sizes
from spmd.layout.tpus import TpuSlice
from spmd_supervisor.protocol import wire

# GKE's largest clusters have 65,000 nodes. The limit keeps a typo from flooding the API server.
MAX_HOSTS = 100_000
# An order lists an elastic job's slices. Status has a row for each, and a larger one for an island.
MAX_ELASTIC_SLICES = wire.MAX_SLICES
MAX_ISLANDS = 32
MAX_HOST_NAME = 63
# Linux's limit on one variable, with its name, its = and its final zero.
MAX_VARIABLE_BYTES = 128 * 1024
TPU_PORT = 8471
# The variables that list a slice's hosts, each with what follows a name in it.
HOST_LIST = ("TPU_WORKER_HOSTNAMES", "")
HOST_LIST_WITH_PORTS = ("TPU_PROCESS_ADDRESSES", f":{TPU_PORT}")


class HostId(NamedTuple):
    slice: int
    host: int

    def name(self, job: str) -> str:
        """The pod's name, and its host name."""
        return f"{job}-{self.slice}-{self.host}"

    def dns_name(self, job: str) -> str:
        """The name under the job's first headless Service, for pods of the same namespace."""
        return f"{self.name(job)}.{job}"


FIRST_HOST = HostId(0, 0)


@dataclass(frozen=True)
class Shape:
    slices: int
    hosts_per_slice: int
    devices_per_host: int
    mesh: tuple[Axis, ...]
    tpu: TpuSlice | None = None
    gpu: str | None = None
    processes_per_host: int = 1
    # None if the job needs all its slices.
    min_slices: int | None = None
    islands: bool = False

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The numbers of slices that the job can run on, smallest first."""
        wanted = range(self.min_slices or self.slices, self.slices + 1)
        if self.islands or len(wanted) == 1:
            return tuple(wanted)
        return fitting_sizes(self.mesh, self.hosts_per_slice * self.devices_per_host, wanted)

    @property
    def elastic(self) -> bool:
        return len(self.sizes) > 1

    @property
    def mesh_slices(self) -> int:
        """How many slices one mesh covers, and so one JAX or PyTorch world, at the full size."""
        return 1 if self.islands else self.slices

    @property
    def mesh_hosts(self) -> int:
        return self.mesh_slices * self.hosts_per_slice

    @property
    def mesh_devices(self) -> int:
        return self.mesh_hosts * self.devices_per_host

    @property
    def mesh_processes(self) -> int:
        return self.mesh_hosts * self.processes_per_host

    @property
    def hosts(self) -> int:
        return self.slices * self.hosts_per_slice

    @property
    def processes(self) -> int:
        return self.hosts * self.processes_per_host

    @property
    def devices(self) -> int:
        return self.hosts * self.devices_per_host

    @property
    def chips(self) -> int | None:
        """TPU chips, of which some hold two devices, or GPUs. A CPU job has none."""
        if self.tpu:
            return self.slices * self.tpu.chips
        return self.devices if self.gpu else None

    @property
    def multi_host_tpu(self) -> bool:
        """Whether a slice's hosts are wired together, so that they stand and fall as one."""
        return self.tpu is not None and self.hosts_per_slice > 1

    @property
    def last_host(self) -> HostId:
        return HostId(self.slices - 1, self.hosts_per_slice - 1)

    @property
    def host_lists(self) -> dict[str, str]:
        if not self.multi_host_tpu:
            return {}
        with_ports = self.tpu is not None and self.tpu.generation.needs_ports
        return dict([HOST_LIST, HOST_LIST_WITH_PORTS] if with_ports else [HOST_LIST])

    @property
    def longest_name_for_host_lists(self) -> int:
        """The job's name is in each entry twice, so a long one can make a list that no process
        could be started with."""
        limits = [MAX_HOST_NAME]
        for variable, suffix in self.host_lists.items():
            entries = (host.dns_name("") + suffix for host in self.slice_host_ids(self.slices - 1))
            room = MAX_VARIABLE_BYTES - len(f"{variable}={','.join(entries)}") - 1
            limits.append(room // (2 * self.hosts_per_slice))
        return min(limits)

    def host_ids(self) -> Iterator[HostId]:
        for slice_id in range(self.slices):
            yield from self.slice_host_ids(slice_id)

    def slice_host_ids(self, slice_id: int) -> Iterator[HostId]:
        return (HostId(slice_id, host) for host in range(self.hosts_per_slice))

    def process_id(self, host: HostId) -> int:
        """Of the host's first process, within its world, at the job's full size."""
        before = 0 if self.islands else host.slice * self.hosts_per_slice
        return (before + host.host) * self.processes_per_host

    def first_host_of_world(self, host: HostId) -> HostId:
        """At the job's full size."""
        return HostId(host.slice, 0) if self.islands else FIRST_HOST
