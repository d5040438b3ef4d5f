"""The client's public face. Its calls block, and work in a notebook, whose own loop is running."""

import contextlib
import os
import time
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from pathlib import Path
from typing import Any, Self, TypeVar

from spmdjob.access import refusals
from spmdjob.access.calling import Caller, end_other_tasks, step
from spmdjob.access.folding import LogLine
from spmdjob.access.hosts import at_work, select
from spmdjob.access.lines import Wanted
from spmdjob.access.results import CommandResult
from spmdjob.api.job import SPMDJob
from spmdjob.api.limits import MAX_HOSTS_FOLLOWED
from spmdjob.api.shape import HostId
from spmdjob.api_server import ApiError
from spmdjob.client import bundle, commands, jobs
from spmdjob.client.connection import Connection
from spmdjob.client.jobs import Ref
from spmdjob.client.kubeconfig import log_in
from spmdjob.client.logs import Logs
from spmdjob.errors import ClusterError, Invalid, NotFound
from spmdjob.manifest.loading import Source, load_job

_Result = TypeVar("_Result")
Job = str | SPMDJob
Hosts = Iterable[tuple[int, int]] | None


class Client:
    """A job is given by its name, or as an SPMDJob that a call has returned, which means that very
    job. Hosts are given as (slice, host) pairs, and None means all."""

    def __init__(
        self,
        *,
        namespace: str | None = None,
        context: str | None = None,
        kubeconfig: str | os.PathLike[str] | None = None,
        remark: Callable[[str], None] = lambda words: None,
    ) -> None:
        """The defaults are kubectl's. `remark` is told of outages, and of what is left out."""
        file = os.fspath(kubeconfig) if kubeconfig else None
        self._connection = Connection(lambda: log_in(file, context), remark)
        self._chosen_namespace = namespace
        self.namespace = namespace or self._connection.namespace
        # By UID, jobs seen to end that may be deleted before `wait` is asked for them.
        self._short_lived: dict[str | None, SPMDJob] = {}
        self._caller = Caller()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Jobs go on."""
        if not self._caller.loop.is_closed():
            self._call(self._end())
            self._caller.close()

    def submit(
        self,
        manifest: Source | SPMDJob,
        *,
        code: str | os.PathLike[str] | None = None,
        overrides: Mapping[str, Any] | None = None,
        replace: bool = False,
    ) -> SPMDJob:
        """`manifest` is a file's path or a mapping. `code` is a folder to send, `overrides` are as
        for `--set`, and `replace` first deletes a job of the same name."""
        if isinstance(manifest, SPMDJob):  # Any remarks were made when it was first loaded.
            job = load_job(manifest.to_json(), overrides)
        else:
            job = load_job(manifest, overrides, remark=self._connection.remark)
        ref = Ref(self._namespace_for(job), job.name)
        if code is None:
            refusals.refuse_stored_code(job)
        parts = bundle.pack(Path(code)) if code is not None else []
        if replace:
            self._call(jobs.rehearse(self._connection, ref, job))
            with contextlib.suppress(NotFound):
                old = self._call(jobs.delete(self._connection, ref))
                self._connection.remark(f"deleted the old {old.name}; waiting for its pods to end")
                self._call(jobs.await_no_pods(self._connection, old))
        return self._call(jobs.submit(self._connection, ref, job, parts))

    def get(self, job: Job) -> SPMDJob:
        return self._call(jobs.read(self._connection, self._ref(job)))

    def jobs(self, *, all_namespaces: bool = False) -> list[SPMDJob]:
        return self._call(
            jobs.read_all(self._connection, None if all_namespaces else self.namespace)
        )

    def watch(self, job: Job, *, timeout: float | None = None) -> Iterator[SPMDJob]:
        """The job now, and after each change until it has ended. Raises TimeoutError."""
        return self._iterate(jobs.watch(self._connection, self._ref(job)), timeout)

    def wait(self, job: Job, *, timeout: float | None = None) -> SPMDJob:
        """The job once it has succeeded or failed. Raises TimeoutError, and leaves it running."""
        if not isinstance(job, str) and job.metadata.uid in self._short_lived:
            return self._short_lived[job.metadata.uid]
        for latest in self.watch(job, timeout=timeout):
            ended = latest
        return ended

    def logs(
        self,
        job: Job,
        *,
        follow: bool = False,
        hosts: Hosts = None,
        attempt: int | None = None,
        tail: int | None = None,
        fold: bool = True,
        max_hosts: int = MAX_HOSTS_FOLLOWED,
    ) -> Iterator[LogLine]:
        """The hosts' output, merged. `follow` goes on until the job has ended. `tail` keeps the
        last lines of each host's past, and `fold` gives a line that several hosts printed once.
        Only `max_hosts` are read, members first, since each takes a connection to the server."""
        found = self.get(job)
        if len(chosen := select(found, hosts)) > max_hosts:
            self._connection.remark(f"reading the first {max_hosts} of {len(chosen)} hosts")
        return self._lines(found, Wanted(chosen, attempt, tail, fold, max_hosts), follow=follow)

    def _lines(self, job: SPMDJob, wanted: Wanted, *, follow: bool) -> Iterator[LogLine]:
        logs = Logs(self._connection, job, wanted)
        if not follow:
            return iter(self._call(logs.past()))
        news = self._iterate(logs.follow(needed=True), None)
        return (line for lines in news if isinstance(lines, list) for line in lines)

    def exec(
        self,
        job: Job,
        command: Sequence[str],
        *,
        hosts: Hosts = None,
        parallel: int = 16,
        timeout: float | None = None,
    ) -> dict[HostId, CommandResult]:
        """Run a command in the hosts' pods, `parallel` at a time, giving each `timeout` seconds.
        With no `hosts`, slices that the job is running without are left out."""
        if isinstance(command, str) or not command or parallel < 1:
            raise Invalid("give the command as a list of words, and `parallel` as 1 or more")
        found = self.get(job)
        chosen = select(found, hosts)
        if hosts is None:
            slices = at_work(found)
            chosen = [host for host in chosen if host.slice in slices]
        return self._call(
            commands.run_on_hosts(self._connection, found, chosen, command, parallel, timeout)
        )

    def suspend(self, job: Job, *, wait: bool = True) -> SPMDJob:
        """The hosts get time to save, and their pods are removed. `wait` waits for that."""
        found = self._call(jobs.suspend(self._connection, self._ref(job)))
        return self._call(jobs.await_suspension(self._connection, found)) if wait else found

    def resume(self, job: Job, *, slices: int | None = None) -> SPMDJob:
        return self._call(jobs.resume(self._connection, self._ref(job), slices))

    def delete(self, job: Job, *, wait: bool = True) -> None:
        """The job goes, with its pods, logs and code. `wait` waits until the pods have ended."""
        found = self._call(jobs.delete(self._connection, self._ref(job)))
        if wait:
            self._call(jobs.await_no_pods(self._connection, found))

    def _namespace_for(self, job: SPMDJob) -> str:
        stated, chosen = job.metadata.namespace, self._chosen_namespace
        if stated and chosen and stated != chosen:
            raise Invalid(f"the manifest's namespace is {stated}, not {chosen}; remove one of them")
        return stated or self.namespace

    def _ref(self, job: Job) -> Ref:
        if isinstance(job, str):
            return Ref(self.namespace, job.removeprefix("spmdjob/"))
        return Ref(job.metadata.namespace or self.namespace, job.name, job.metadata.uid)

    def _call(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        try:
            return self._caller.call(work)
        except ApiError as error:
            raise ClusterError(str(error)) from None

    def _iterate(self, source: AsyncIterator[_Result], timeout: float | None) -> Iterator[_Result]:
        deadline = None if timeout is None else time.monotonic() + timeout

        while found := self._call(step(source, deadline)):
            (news,) = found
            ended = news if isinstance(news, SPMDJob) and news.has_ended else None
            if ended and ended.spec.ttl_seconds_after_finished is not None:
                self._short_lived[ended.metadata.uid] = ended
            yield news
            if deadline is not None and time.monotonic() > deadline and not ended:
                raise TimeoutError

    async def _end(self) -> None:
        await end_other_tasks()
        await self._connection.aclose()
