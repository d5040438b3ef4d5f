"""Finds jobs on machines, from what the machines hold."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace

from spmdjob.access import refusals
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.decide.world import Instance, Obstacle
from spmdjob.errors import ClusterError, Invalid, NotFound, SPMDJobError
from spmdjob.ssh.naming import site
from spmdjob.ssh.reaching.fleet import Fleet, Remote, by_host, on_each
from spmdjob.ssh.record import Record
from spmdjob.ssh.running.copies import Copies
from spmdjob.ssh.running.hosts import Hosts
from spmdjob.ssh.running.steward import Steward


async def find(fleet: Fleet, name: str) -> Copies:
    name = name.removeprefix("spmdjob/")
    refusals.check_name(name)
    await _reach(fleet, name)
    if records := await records_on(fleet.connected, name):
        if not ((copies := Copies(fleet, records[-1])).sights and copies.has_the_right_machines):
            raise _wrong_machines(records[-1])
        return copies
    if troubles := fleet.troubles():
        raise ClusterError(
            f"no host that answers has a job {name}, and these do not:" + by_host(troubles.items())
        )
    site.forget(name, fleet.site)
    raise NotFound(f"there is no job {name} on {', '.join(fleet.site.names)}")


async def find_all(fleet: Fleet, remark: Callable[[str], None]) -> list[SPMDJob]:
    await _reach(fleet, None)
    if problems := fleet.troubles():
        remark("some hosts are left out:" + by_host(problems.items()))
    records = await records_on(fleet.connected, None)
    return [await _as_it_stands(fleet, record, remark) for record in records]


async def records_on(remotes: Iterable[Remote], name: str | None) -> list[Record]:
    """The newest of each job, or of each with that name, in any place. The last made comes last."""
    held, _ = await on_each(remotes, lambda remote: remote.ask("records", name=name))
    records = [Record.from_host(one) for each in held.values() for one in each]
    records.sort(key=lambda one: (one.job.metadata.creation_timestamp or 0, one.stamp))
    return list({record.job.uid: record for record in records}.values())


async def instances_of(copies: Copies, job: SPMDJob) -> dict[HostId, Instance]:
    """For showing. One on a machine that does not answer is not known to run."""
    with contextlib.closing(Hosts(copies, lambda: None)) as hosts:
        found = hosts.instances(job)
    for host, remote in copies.remotes.items():
        if host in found and not remote.connected:
            why = Obstacle("no answer over ssh", str(remote.trouble))
            found[host] = replace(found[host], running=False, obstacle=why)
    return found


def _wrong_machines(record: Record) -> Invalid:
    return Invalid(
        f"{record.job.name} was run on {','.join(record.machines)}; name all of those machines, "
        "in that order"
    )


async def _reach(fleet: Fleet, name: str | None) -> None:
    await fleet.attend(name, patiently=False)
    if not fleet.connected:
        raise ClusterError("no host answers:" + by_host(fleet.troubles().items()))


async def _as_it_stands(fleet: Fleet, record: Record, remark: Callable[[str], None]) -> SPMDJob:
    if record.job.has_ended or len(record.machines) != len(fleet.remotes):
        return record.job
    name = record.job.name
    await on_each(fleet.connected, lambda one: one.ask("attend", name=name, index=one.index))
    with contextlib.suppress(SPMDJobError):
        if (copies := Copies(fleet, record)).sights and copies.has_the_right_machines:
            return await Steward(copies, remark).preview()
    return record.job
