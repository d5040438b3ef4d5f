"""Reads and writes the hosts' copies of a job's record, so that one controller at a time may act.

A controller first lays a claim, higher than any that it sees, on every host that answers, and only
then reads the newest record. A host that has a claim refuses writes and requests under a lower one.
A write counts once one host has it, since a job must be able to go on with a single host left. So
two controllers can both act only while no host answers both.
"""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Callable, Coroutine
from typing import Any

from spmdjob.api.base import Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.errors import NotFound
from spmdjob.ssh.reaching.fleet import Fleet, Remote, on_each
from spmdjob.ssh.reaching.troubles import Trouble
from spmdjob.ssh.reaching.tunnel import HostError, Unreachable
from spmdjob.ssh.record import Record, Stamp

# How much longer than the first host's answer the others' are waited for.
_LATE_SECONDS = 1


class Deposed(Exception):
    """Another controller has claimed the job."""


class Copies:
    def __init__(self, fleet: Fleet, record: Record, *, claimed: bool = False) -> None:
        self.fleet, self.record, self.uid = fleet, record, record.job.uid
        self.claim: list[Any] | None = list(record.stamp[:2]) if claimed else None
        # A host has a later claim than ours.
        self._refused = False
        self._putting: dict[Remote, asyncio.Task[bool]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    @functools.cached_property
    def remotes(self) -> dict[HostId, Remote]:
        """Each host's machine, once those are known to be the job's."""
        return dict(zip(self.record.job.spec.shape.host_ids(), self.fleet.remotes, strict=True))

    @property
    def sights(self) -> dict[Remote, dict[str, Any]]:
        """Of the hosts that answer, and have this very job."""
        found = ((remote, remote.sight or {}) for remote in self.fleet.connected)
        return {remote: sight for remote, sight in found if sight.get("uid") == self.uid}

    @property
    def is_controlled(self) -> bool:
        sights = self.sights.values()
        highest = max((sight["claim"] for sight in sights), default=None)
        return any(sight["controlled"] for sight in sights if sight["claim"] == highest)

    @property
    def alive(self) -> int:
        """How many of them have a supervisor."""
        return sum(sight.get("instance", {}).get("alive", False) for sight in self.sights.values())

    def is_a_stranger(self, remote: Remote) -> bool:
        """It lacks the job, and nothing says that it is the machine that had it."""
        lacks_it = remote.sight is not None and remote.sight.get("uid") != self.uid
        return lacks_it and remote.name != self.record.machines[remote.index]

    @property
    def has_the_right_machines(self) -> bool:
        """Another computer may know them by other names, so only what is surely wrong counts."""
        names, known = self.fleet.site.names, self.record.machines
        if names != known and (len(names) != len(known) or sorted(names) == sorted(known)):
            return False
        return not any(map(self.is_a_stranger, self.fleet.remotes))

    async def refresh(self) -> SPMDJob:
        """Raises NotFound and HostError."""
        if not (sights := self.sights):
            self._raise_absence()
        holder = max(sights, key=lambda remote: sights[remote]["stamp"])
        if Stamp(*sights[holder]["stamp"]) > self.record.stamp:
            found = await holder.ask("record")
            if found and (record := Record.from_host(found)).job.uid == self.uid:
                self.record = record
        return self.record.job

    async def take_control(self, edit: Callable[[SPMDJob], SPMDJob]) -> None:
        """Raises Deposed, NotFound and HostError, after which the claim must be released."""
        claims = (sight["claim"][0] for sight in self.sights.values())
        self.claim = [max([self.record.stamp.term, *claims]) + 1, secrets.token_hex(8)]
        await self._put_on_all(None)
        await self.store(edit(await self.refresh()))

    def release(self) -> None:
        if (claim := self.claim) is not None:
            self.claim, self._refused = None, False
            self.in_background(on_each(self.sights, lambda one: one.ask("release", claim=claim)))

    def confirm(self) -> None:
        """Also brings a host that has been away up to date. Raises Deposed and NotFound."""
        if not (sights := self.sights):
            self._raise_absence()
        if self.claim is None or any(sight["claim"] > self.claim for sight in sights.values()):
            raise Deposed
        for remote, sight in sights.items():
            is_behind = Stamp(*sight["stamp"]) < self.record.stamp or not sight["controlled"]
            if is_behind and not self._is_busy(remote):
                self._putting[remote] = self.in_background(self._put(remote, self.record.to_json()))

    async def store(self, job: SPMDJob) -> None:
        if self.claim is None:
            raise Deposed
        stamp = Stamp(self.claim[0], self.claim[1], self.record.stamp.serial + 1)
        # Before it is sent: a host may keep a write whose answer is lost, and no two may be alike.
        self.record = self.record.model_copy(update={"stamp": stamp, "job": job})
        await self._put_on_all(self.record.to_json())

    def in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _put_on_all(self, record: Json | None) -> None:
        if not (holders := list(self.sights)):
            self._raise_absence()
        prompt = [remote for remote in holders if not self._is_busy(remote)]
        tasks = {remote: self.in_background(self._put(remote, record)) for remote in holders}
        self._putting |= tasks
        for answer in asyncio.as_completed(tasks.values()):
            if await answer:
                break
        else:
            if not self._refused:
                raise Unreachable(Trouble("no host has taken the job's state"))
        if prompt:
            await asyncio.wait([tasks[remote] for remote in prompt], timeout=_LATE_SECONDS)
        if self._refused:
            raise Deposed

    async def _put(self, remote: Remote, record: Json | None) -> bool:
        """Whether the host has it."""
        if (claim := self.claim) is None:
            return False
        with contextlib.suppress(HostError):
            if await remote.ask("put", uid=self.uid, claim=claim, record=record):
                return True
            self._refused |= claim == self.claim
        return False

    def _is_busy(self, remote: Remote) -> bool:
        return remote in self._putting and not self._putting[remote].done()

    def _raise_absence(self) -> None:
        if self.fleet.connected:
            raise NotFound(f"{self.record.job.name} has been deleted")
        raise Unreachable(Trouble("no host answers"))
