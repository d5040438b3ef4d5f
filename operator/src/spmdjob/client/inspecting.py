"""What only the command line asks of a client. These give types that are not public."""

from collections.abc import Iterator

from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.client.blocking import Client, Hosts
from spmdjob.client.commands import read_stacks
from spmdjob.client.folding import LogLine
from spmdjob.client.hosts import read_pods, select
from spmdjob.client.jobs import await_no_pods
from spmdjob.client.logs import Logs, Wanted
from spmdjob.gang.stacks import Group
from spmdjob.gang.world import Pod


class Inspector(Client):
    def attach(self, job: SPMDJob, wanted: Wanted) -> Iterator[SPMDJob | list[LogLine]]:
        """The job's changes, among its lines."""
        return self._iterate(Logs(self._connection, job, wanted).follow(needed=False), None)

    def pods(self, job: SPMDJob) -> dict[HostId, Pod]:
        return self._call(read_pods(self._connection, job, select(job, None)))

    def await_no_pods(self, job: SPMDJob) -> None:
        self._call(await_no_pods(self._connection, job))

    def stacks(self, job: SPMDJob, hosts: Hosts, parallel: int) -> list[Group]:
        return self._call(read_stacks(self._connection, job, select(job, hosts), parallel))
