"""The backend for one job over ssh. Its record is on its machines, and its hosts are keepers."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Callable

from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Status
from spmdjob.control.backend import Outdated
from spmdjob.decide.actions import Actions
from spmdjob.decide.events import Event
from spmdjob.decide.world import World
from spmdjob.ssh import plan
from spmdjob.ssh.reaching.troubles import Trouble
from spmdjob.ssh.reaching.tunnel import Unreachable
from spmdjob.ssh.running.copies import Copies
from spmdjob.ssh.running.hosts import Hosts

# News wakes the loop, so this only bounds how late a time limit is noticed.
_LOOK_SECONDS = 0.5
_GREETING_SECONDS = 3
_ASLEEP_SECONDS = 10

Edit = Callable[[SPMDJob], SPMDJob]
# Whether the caller has seen enough, given the job and whether it is at rest.
Until = Callable[[SPMDJob, bool], bool]


class SshBackend:
    """It needs the claim, and the loop ends when that is lost, or when no host answers."""

    def __init__(
        self, copies: Copies, edits: deque[Edit], until: Until, tell: Callable[[SPMDJob], None]
    ) -> None:
        self._copies, self._edits, self._until, self._tell = copies, edits, until, tell
        self.news = asyncio.Event()
        self._observed_at: float | None = None
        self.hosts = Hosts(copies, self.news.set)
        copies.fleet.watchers.add(self.news.set)

    def close(self) -> None:
        self._copies.fleet.watchers.discard(self.news.set)
        self.hosts.close()

    async def greet(self) -> None:
        """Before the first pass, which would otherwise judge the job without its reports."""

        def all_heard() -> bool:
            hosts = self.hosts.look(self._copies.record.job).values()
            return sum(host.connected for host in hosts) >= self._copies.alive

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GREETING_SECONDS):
                while not all_heard():
                    await self.news.wait()
                    self.news.clear()

    async def read(self, *, afresh: bool) -> SPMDJob:
        self._copies.confirm()
        while self._edits:
            await self._copies.store(self._edits[0](self._copies.record.job))
            self._edits.popleft()
        return self._copies.record.job

    def observe(self, job: SPMDJob) -> World:
        world, before = self.hosts.observe(job), self._observed_at
        self._observed_at = world.now
        if before is not None and world.now > before + _ASLEEP_SECONDS:
            # Connections still seem to be up, and all that they have said is old.
            raise Unreachable(Trouble("this computer has been asleep"))
        return world

    async def store(self, job: SPMDJob, status: Status) -> SPMDJob:
        await self.confirm(job)
        await self._copies.store(stored := job.model_copy(update={"status": status}))
        self._tell(stored)
        return stored

    async def confirm(self, job: SPMDJob) -> None:
        self._copies.confirm()
        if self._edits:
            raise Outdated

    def send(self, job: SPMDJob, actions: Actions, world: World) -> None:
        record = self._copies.record
        common = plan.addressed(actions.order, min(actions.order.members, default=0), record)
        own = {i: plan.addressed(order, i, record) for i, order in actions.slice_orders.items()}
        self.hosts.links.send(lambda host: own.get(host.slice, common))

    async def act(self, job: SPMDJob, actions: Actions, world: World) -> None:
        for instance in (*actions.delete, *actions.force_delete):
            self.hosts.end(instance, delete=True)
        for instance in actions.expire:
            self.hosts.end(instance, delete=False)
        for host in actions.create:
            self.hosts.start(host, (job.status or Status()).of_slice(host.slice))

    async def announce(self, job: SPMDJob, event: Event) -> None:
        """Whoever is attached finds the events by comparing statuses, as on a cluster."""

    def rest_seconds(self, job: SPMDJob, actions: Actions, world: World) -> float:
        is_done = not self._edits and self._until(job, actions.at_rest)
        return math.inf if is_done else _LOOK_SECONDS

    async def pass_failed(self, error: Exception) -> None:
        raise error


class Onlooker(SshBackend):
    """For one pass, which finds how a job stands that nobody controls, and changes nothing."""

    def __init__(self, copies: Copies) -> None:
        super().__init__(copies, deque(), lambda *_: True, lambda _: None)
        self.job = copies.record.job

    async def read(self, *, afresh: bool) -> SPMDJob:
        await self.greet()
        return self.job

    async def store(self, job: SPMDJob, status: Status) -> SPMDJob:
        self.job = job.model_copy(update={"status": status})
        return self.job

    async def confirm(self, job: SPMDJob) -> None:
        pass

    def send(self, job: SPMDJob, actions: Actions, world: World) -> None:
        pass

    async def act(self, job: SPMDJob, actions: Actions, world: World) -> None:
        pass
