"""Looks after a job for one command. It runs the loop if no other does, and else watches."""

import contextlib
import time
from collections import deque
from collections.abc import Callable

from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Phase, Status
from spmdjob.control.loop import Loop
from spmdjob.errors import Invalid, NotFound
from spmdjob.ssh.reaching.fleet import Fleet, by_host
from spmdjob.ssh.reaching.tunnel import HostError
from spmdjob.ssh.record import Record
from spmdjob.ssh.running.backend import Edit, Onlooker, SshBackend, Until
from spmdjob.ssh.running.copies import Copies, Deposed

_RETRY_SECONDS = 1
_QUIET_SECONDS = 3


def has_ended(job: SPMDJob, at_rest: bool) -> bool:
    return at_rest and job.has_ended


def is_at_rest(job: SPMDJob, at_rest: bool) -> bool:
    return at_rest


def has_begun(job: SPMDJob, at_rest: bool) -> bool:
    return at_rest or (job.status or Status()).phase is Phase.RUNNING


def check_machines(record: Record, fleet: Fleet) -> None:
    """Another computer may know them by other names, so only what is surely wrong is refused."""
    names, known = fleet.site.names, record.machines
    if names != known and (len(names) != len(known) or sorted(names) == sorted(known)):
        raise wrong_machines(record)


def wrong_machines(record: Record) -> Invalid:
    return Invalid(
        f"{record.job.name} was run on {','.join(record.machines)}; name all of those machines, "
        "in that order"
    )


class Steward:
    def __init__(self, copies: Copies, remark: Callable[[str], None]) -> None:
        self.copies, self._remark = copies, remark
        self._edits = deque[Edit]()
        self._backend: SshBackend | None = None

    @property
    def job(self) -> SPMDJob:
        return self.copies.record.job

    @property
    def is_needed(self) -> bool:
        """It controls the job, and there is more to do."""
        return self.copies.claim is not None and bool(self.copies.sights) and not self._rests()

    def set_suspend(self, value: bool) -> None:
        """The next `attend`, or the one under way, takes control and stores it."""

        def edit(job: SPMDJob) -> SPMDJob:
            if job.has_ended or job.spec.suspend == value:
                return job
            changes = {"generation": (job.metadata.generation or 0) + 1, "deletion_timestamp": None}
            metadata = job.metadata.model_copy(update=changes)
            spec = job.spec.model_copy(update={"suspend": value})
            return job.model_copy(update={"spec": spec, "metadata": metadata})

        self._edits.append(edit)
        self.copies.fleet.changed()

    def end_all_now(self) -> None:
        if self._backend is not None:
            for instance in self._backend.hosts.instances(self.job).values():
                self._backend.hosts.end(instance, delete=True)

    async def attend(self, until: Until, tell: Callable[[SPMDJob], None] = lambda _: None) -> None:
        """Raises NotFound. Hosts that do not answer are waited for without end."""
        copies, fleet = self.copies, self.copies.fleet
        while True:
            if not fleet.connected:
                await self._await_the_hosts()
            seen = [remote.sight for remote in fleet.connected]
            try:
                if await self._take_a_turn(until, tell):
                    return
            except Deposed:
                continue
            except HostError:
                copies.claim = None  # Its last write may be on no host, and another may have acted.
            await fleet.until(
                lambda seen=seen: seen != [remote.sight for remote in fleet.connected],  # type: ignore[misc]
                _RETRY_SECONDS,
            )

    async def stop_for_good(self) -> None:
        """Whoever else is attached then takes it as deleted."""

        def doom(job: SPMDJob) -> SPMDJob:
            metadata = job.metadata.model_copy(update={"deletion_timestamp": time.time()})
            return job.model_copy(update={"metadata": metadata})

        if self.copies.alive:
            self.set_suspend(True)
            self._edits.append(doom)
            await self.attend(is_at_rest)

    async def preview(self) -> SPMDJob:
        """The record of a job that nobody controls is as old as its last controller's going."""
        job = await self.copies.refresh()
        if self.copies.claim or self.copies.is_controlled or job.has_ended or self._rests():
            return job
        with contextlib.closing(Onlooker(self.copies)) as onlooker:
            await Loop(onlooker).one_pass(afresh=True)
        if (status := onlooker.job.status) is None or status.phase.final:
            return onlooker.job
        note = f"no command controls it, so nothing restarts until `spmdjob wait {job.name}` does"
        status = status.model_copy(update={"message": f"{status.message}; {note}"})
        return job.model_copy(update={"status": status})

    async def _take_a_turn(self, until: Until, tell: Callable[[SPMDJob], None]) -> bool:
        """Returns whether the caller has seen enough."""
        copies = self.copies
        if copies.claim is None:
            tell(await copies.refresh())
            if not self._edits and until(self.job, self._rests()):
                return True
            if not self._edits and self.job.metadata.deletion_timestamp and self._rests():
                raise NotFound(f"{self.job.name} has been deleted")
            if copies.is_controlled and not self._edits:
                return False
            await copies.take_control()
        self._backend = SshBackend(copies, self._edits, until, tell)
        try:
            await Loop(self._backend).run()
        finally:
            self._backend.close()
            self._backend = None
        return True

    def _rests(self) -> bool:
        phase = (self.job.status or Status()).phase
        is_suspended = phase is Phase.SUSPENDED and self.job.spec.suspend
        return (phase.final or is_suspended) and not self.copies.alive

    async def _await_the_hosts(self) -> None:
        fleet = self.copies.fleet
        await fleet.until(lambda: fleet.connected, _QUIET_SECONDS)
        if was_long := not fleet.connected:
            self._remark(
                "no host answers; training goes on wherever it can, and this command keeps trying"
                + by_host(fleet.troubles().items())
            )
        await fleet.await_return()
        if was_long:
            self._remark("in touch with the hosts again")
