"""What only the command line asks of a client. These give types that are not public."""

from collections.abc import Callable, Iterator

from spmdjob.access.folding import LogLine
from spmdjob.access.hosts import select
from spmdjob.access.lines import Wanted
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.checkup.finding import Finding
from spmdjob.client.blocking import Client, Hosts
from spmdjob.client.commands import read_stacks
from spmdjob.client.connection import Refused
from spmdjob.client.examining import Examination
from spmdjob.client.hosts import read_pods
from spmdjob.client.jobs import await_no_pods, check_namespace
from spmdjob.client.logs import Logs
from spmdjob.decide.failures.stacks import Group
from spmdjob.pods.status import Pod


class Inspector(Client):
    @property
    def place(self) -> str:
        return f"in the namespace {self.namespace}"

    def attach(self, job: SPMDJob, wanted: Wanted) -> Iterator[SPMDJob | list[LogLine]]:
        """The job's changes, among its lines."""
        return self._iterate(Logs(self._connection, job, wanted).follow(needed=False), None)

    def lines(self, job: SPMDJob, wanted: Wanted, *, follow: bool) -> Iterator[LogLine]:
        return self._lines(job, wanted, follow=follow)

    def pods(self, job: SPMDJob) -> dict[HostId, Pod] | None:
        """None if the caller may not read them."""
        try:
            return self._call(read_pods(self._connection, job, select(job, None)))
        except Refused:
            return None

    def await_no_pods(self, job: SPMDJob) -> None:
        self._call(await_no_pods(self._connection, job))

    def examine(
        self, job: SPMDJob | None, probe_seconds: float | None, tell: Callable[[Finding], None]
    ) -> None:
        """`tell` is called from the client's own thread."""
        namespace = check_namespace(self._namespace_for(job) if job else self.namespace)
        self._call(Examination(self._connection, namespace, job, probe_seconds).run(tell))

    def stacks(self, job: SPMDJob, hosts: Hosts, parallel: int) -> list[Group]:
        return self._call(read_stacks(self._connection, job, select(job, hosts), parallel))
