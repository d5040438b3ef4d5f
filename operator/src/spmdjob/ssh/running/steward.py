"""Looks after a job for one command. It runs the loop if no other does, and else watches."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Island, Phase, Status
from spmdjob.control.loop import Loop
from spmdjob.errors import NotFound
from spmdjob.ssh.reaching.fleet import by_host
from spmdjob.ssh.reaching.tunnel import HostError
from spmdjob.ssh.running.backend import Edit, Onlooker, SshBackend, Until
from spmdjob.ssh.running.copies import Copies, Deposed

_RETRY_SECONDS, _PAUSE_SECONDS = 1, 0.2
_QUIET_SECONDS = 3
_Governed = TypeVar("_Governed", Status, Island)


def has_ended(job: SPMDJob, at_rest: bool) -> bool:
    return at_rest and job.has_ended


def is_at_rest(job: SPMDJob, at_rest: bool) -> bool:
    return at_rest


def has_begun(job: SPMDJob, at_rest: bool) -> bool:
    return at_rest or (job.status or Status()).phase is Phase.RUNNING


def _with_a_fresh_wait(job: SPMDJob) -> SPMDJob:
    """No attempt can start without a controller, so that time is not held against the hosts."""

    def renewed(one: _Governed) -> _Governed:
        if one.recovery.waiting_since is None:
            return one
        recovery = one.recovery.model_copy(update={"waiting_since": time.time()})
        return one.model_copy(update={"recovery": recovery})

    if (status := job.status) is None:
        return job
    islands = status.islands and list(map(renewed, status.islands))
    return job.model_copy(
        update={"status": renewed(status).model_copy(update={"islands": islands})}
    )


class Steward:
    def __init__(self, copies: Copies, remark: Callable[[str], None]) -> None:
        self.copies, self._remark = copies, remark
        self._has_attended = False
        self._edits = deque[Edit]()
        self._backend: SshBackend | None = None

    @property
    def job(self) -> SPMDJob:
        return self.copies.record.job

    @property
    def is_needed(self) -> bool:
        """There is more to do, and it controls the job, or would once a host answered."""
        if not self.copies.fleet.connected:
            return self._has_attended and not (self._edits or self._rests())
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
        self._has_attended = True
        while True:
            if not fleet.connected:
                await self._await_the_hosts()
            seen = [remote.sight for remote in fleet.connected]
            try:
                if await self._take_a_turn(until, tell):
                    return
            except Deposed:
                copies.release()
            except HostError:
                copies.release()  # Its last write may be on no host, and another may have acted.
                await asyncio.sleep(_PAUSE_SECONDS)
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
            await copies.take_control(_with_a_fresh_wait)
        self._backend = SshBackend(copies, self._edits, until, tell)
        try:
            await self._backend.greet()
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
