"""What the command line asks of one job over ssh. Its calls block, as a cluster client's do."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from typing import Self, TypeVar

from spmdjob.access import refusals, results
from spmdjob.access.calling import step
from spmdjob.access.folding import LogLine
from spmdjob.access.lines import Wanted
from spmdjob.access.results import CommandResult
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.api.status import Phase
from spmdjob.decide.failures.stacks import Group
from spmdjob.decide.world import Instance
from spmdjob.errors import ClusterError, Invalid
from spmdjob.ssh import finding, removing
from spmdjob.ssh.logs import Logs
from spmdjob.ssh.naming import site
from spmdjob.ssh.reaching.dialling import Dialling
from spmdjob.ssh.reaching.fleet import by_host
from spmdjob.ssh.reaching.tunnel import HostError
from spmdjob.ssh.running.steward import Steward, has_begun, has_ended, is_at_rest
from spmdjob.ssh.starting.submitting import Submission, check_free

_Result = TypeVar("_Result")
_WATCH_SECONDS = 1


class SshClient:
    def __init__(self, dialling: Dialling, remark: Callable[[str], None]) -> None:
        self._dialling, self._call, self._remark = dialling, dialling.caller.call, remark
        self._fleet = dialling.fleet
        self._attended: Steward | None = None
        self._is_stopping = False
        self.place = f"on {', '.join(self._fleet.site.names)}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """If this command controls a job that goes on, a process in the background takes over."""
        is_needed = self._attended is not None and self._attended.is_needed
        self._dialling.close()
        if is_needed:
            self._dialling.hand_over(self._steward.job.name)

    def submit(self, job: SPMDJob, code: Path | None, ports: str, *, replace: bool) -> SPMDJob:
        submission = Submission(self._fleet, job, code, ports, self._remark)
        self._attended = Steward(self._call(submission.carry_out(replace=replace)), self._remark)
        site.remember(job.name, self._fleet.site)
        return self._steward.job

    def get(self, job: str | SPMDJob) -> SPMDJob:
        if self._attended is None:
            name = job if isinstance(job, str) else job.name
            self._attended = Steward(self._call(finding.find(self._fleet, name)), self._remark)
        return self._call(self._steward.preview())

    def jobs(self, *, all_namespaces: bool = False) -> list[SPMDJob]:
        return self._call(finding.find_all(self._fleet, self._remark))

    def watch(self, job: SPMDJob) -> Iterator[SPMDJob]:
        yield job
        while not job.has_ended:
            time.sleep(_WATCH_SECONDS)
            if job != (job := self.get(job)):
                yield job

    def pods(self, job: SPMDJob) -> dict[HostId, Instance]:
        return self._call(finding.instances_of(self._steward.copies, job))

    def attach(self, job: SPMDJob, wanted: Wanted) -> Iterator[SPMDJob | list[LogLine]]:
        """Until the job has ended, or has been stopped by `interrupt`."""

        def until(job: SPMDJob, at_rest: bool) -> bool:
            return at_rest if self._is_stopping else has_ended(job, at_rest)

        yield from self._iterate(Logs(self._steward, wanted, self._remark).follow(until))
        if problem := self._unreached():
            self._remark(problem)

    def interrupt(self) -> None:
        """The first time, the hosts get time to save. The second time, nobody waits."""
        now, self._is_stopping = self._is_stopping, True
        act = self._steward.end_all_now if now else lambda: self._steward.set_suspend(True)
        self._dialling.caller.loop.call_soon_threadsafe(act)

    @property
    def any_answers(self) -> bool:
        return bool(self._fleet.connected)

    def lines(self, job: SPMDJob, wanted: Wanted, *, follow: bool) -> Iterator[LogLine]:
        if not follow:
            return iter(self._call(Logs(self._steward, wanted, self._remark).past()))
        return (
            line for news in self.attach(job, wanted) if isinstance(news, list) for line in news
        )

    def exec(
        self,
        job: SPMDJob,
        command: Sequence[str],
        *,
        hosts: Sequence[HostId],
        parallel: int,
        timeout: float | None,
    ) -> dict[HostId, CommandResult]:
        return self._call(self._run(hosts, parallel, "run", command=command, timeout=timeout))

    def stacks(self, job: SPMDJob, hosts: Sequence[HostId], parallel: int) -> list[Group]:
        if not self._steward.copies.alive:
            raise Invalid(f"{job.name} is not running on any host that answers")
        asking = self._run(hosts, parallel, "stacks", timeout=results.STACKS_SECONDS)
        return results.stack_groups(self._call(asking))

    def suspend(self, job: SPMDJob, *, wait: bool) -> SPMDJob:
        self._set_suspend(True)
        self._call(self._steward.attend(is_at_rest if wait else lambda *_: True))
        if problem := self._unreached():
            raise ClusterError(problem)
        return self._steward.job

    def resume(self, job: str, *, slices: int | None) -> SPMDJob:
        found = self.get(job)
        refusals.refuse_to_resume_if_ended(found)
        if slices not in (None, found.spec.slices):
            raise Invalid(
                f"over ssh a job keeps its machines; for {slices} slices, run it again with "
                f"--replace --set slices={slices}, and it goes on from its checkpoint"
            )
        if not found.spec.suspend:
            return found
        self._call(check_free(self._steward.copies))
        self._set_suspend(False)
        if (status := self.start().status) and status.phase is Phase.FAILED:
            raise ClusterError(f"{found.name} has failed: {status.message}")
        return self._steward.job

    def start(self) -> SPMDJob:
        """Controls the job until it runs."""
        self._call(self._steward.attend(has_begun))
        return self._steward.job

    def delete(self, job: SPMDJob, *, wait: bool) -> None:
        """It always waits, since there is no operator to finish the work."""
        if problem := self._call(removing.remove(self._steward, self._remark)):
            raise ClusterError(problem)

    def await_no_pods(self, job: SPMDJob) -> None:
        pass

    async def _run(
        self, hosts: Sequence[HostId], parallel: int, op: str, **arguments: object
    ) -> dict[HostId, CommandResult]:
        remotes = self._steward.copies.remotes
        seats = asyncio.Semaphore(parallel)

        async def run(host: HostId) -> CommandResult:
            try:
                async with seats:
                    how, data = await remotes[host].call(
                        op, most=results.MAX_OUTPUT + 1, **arguments
                    )
            except HostError as error:
                return CommandResult(None, problem=str(error))
            problem = results.TIMED_OUT if how["code"] is None else how["problem"]
            return results.as_result(
                how["code"], data[: how["split"]], data[how["split"] :], problem
            )

        return dict(zip(hosts, await asyncio.gather(*map(run, hosts)), strict=True))

    def _set_suspend(self, value: bool) -> None:
        self._dialling.caller.loop.call_soon_threadsafe(self._steward.set_suspend, value)

    def _unreached(self) -> str | None:
        if not (unreached := self._fleet.troubles()):
            return None
        return (
            "these hosts could not be told to stop; if they are up, run "
            f"`spmdjob suspend {self._steward.job.name}` when they answer:"
            + by_host(unreached.items())
        )

    def _iterate(self, source: AsyncIterator[_Result]) -> Iterator[_Result]:
        while found := self._call(step(source)):
            yield found[0]

    @property
    def _steward(self) -> Steward:
        assert self._attended is not None
        return self._attended
