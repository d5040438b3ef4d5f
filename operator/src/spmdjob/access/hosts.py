"""Choosing among a job's hosts."""

import itertools
from collections.abc import Collection, Iterable, Sequence

from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.api.status import Phase, Status
from spmdjob.errors import Invalid


def select(job: SPMDJob, hosts: Iterable[tuple[int, int]] | None) -> list[HostId]:
    """None means all."""
    shape = job.spec.shape
    if hosts is None:
        return list(shape.host_ids())
    chosen = sorted(set(itertools.starmap(HostId, hosts)))
    for host in chosen:
        if not (0 <= host.slice < shape.slices and 0 <= host.host < shape.hosts_per_slice):
            raise Invalid(
                f"{job.name} has no host {host.host} in slice {host.slice}: it has the slices "
                f"0..{shape.slices - 1}, each with the hosts 0..{shape.hosts_per_slice - 1}"
            )
    return chosen


def at_work(job: SPMDJob) -> Collection[int]:
    """The slices that a running job runs on. Those of any other job are all alike."""
    status = job.status or Status()
    if status.phase is Phase.RUNNING and status.members:
        return set(status.members)
    return range(job.spec.slices)


def foremost(job: SPMDJob, hosts: Sequence[HostId], most: int) -> Sequence[HostId]:
    """No more than so many. The job's members come first, since a spare prints nothing."""
    members = set((job.status and job.status.members) or ())
    return sorted(sorted(hosts, key=lambda host: host.slice not in members)[:most])
