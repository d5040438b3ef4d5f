"""How many slices, hosts and devices a job has, and what each host is called."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from spmd.axes import Axis
from spmdjob.api.accelerators import TpuSlice

# GKE's largest clusters have 65,000 nodes. The limit keeps a typo from flooding the API server.
MAX_HOSTS = 100_000
MAX_HOST_NAME = 63


class HostId(NamedTuple):
    slice: int
    host: int

    def name(self, job: str) -> str:
        """The pod's name, and its host name."""
        return f"{job}-{self.slice}-{self.host}"

    def dns_name(self, job: str) -> str:
        """The name under the job's headless Service, for pods of the same namespace."""
        return f"{self.name(job)}.{job}"


FIRST_HOST = HostId(0, 0)


@dataclass(frozen=True)
class Shape:
    slices: int
    hosts_per_slice: int
    devices_per_host: int
    mesh: tuple[Axis, ...]
    tpu: TpuSlice | None = None

    @property
    def hosts(self) -> int:
        return self.slices * self.hosts_per_slice

    @property
    def devices(self) -> int:
        return self.hosts * self.devices_per_host

    @property
    def multi_host_tpu(self) -> bool:
        """Whether a slice's hosts are wired together, so that they stand and fall as one."""
        return self.tpu is not None and self.hosts_per_slice > 1

    @property
    def last_host(self) -> HostId:
        return HostId(self.slices - 1, self.hosts_per_slice - 1)

    def host_ids(self) -> Iterator[HostId]:
        for slice_id in range(self.slices):
            yield from self.slice_host_ids(slice_id)

    def slice_host_ids(self, slice_id: int) -> Iterator[HostId]:
        return (HostId(slice_id, host) for host in range(self.hosts_per_slice))

    def process_id(self, host: HostId) -> int:
        return host.slice * self.hosts_per_slice + host.host
