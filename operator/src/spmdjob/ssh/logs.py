"""The output of a job's hosts as one stream, from the logs on their disks."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator

from spmdjob.access.folding import LogLine
from spmdjob.access.hosts import foremost
from spmdjob.access.lines import Held, Wanted, as_line, last_drawn, merged
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.ssh.reaching.fleet import Remote, by_host, on_each
from spmdjob.ssh.reaching.tunnel import HostError
from spmdjob.ssh.running.backend import Until
from spmdjob.ssh.running.steward import Steward

_TICK_SECONDS = 0.1
_WAIT_SECONDS = 30
# Lines that a terminal has not taken wait on the hosts' disks.
_BATCHES_HELD = 64


class Logs:
    def __init__(self, steward: Steward, wanted: Wanted, remark: Callable[[str], None]) -> None:
        self._steward, self._wanted, self._remark = steward, wanted, remark
        self._fleet, job = steward.copies.fleet, steward.job
        self._remotes = steward.copies.remotes
        self._ids = {remote: host for host, remote in self._remotes.items()}
        self._hosts = foremost(job, wanted.hosts, wanted.most)
        self._positions: dict[HostId, int] = {}
        self._readers: dict[HostId, asyncio.Task[None]] = {}
        self._news: asyncio.Queue[SPMDJob | list[LogLine]] = asyncio.Queue()
        self._room = asyncio.Semaphore(_BATCHES_HELD)
        self._told: SPMDJob | None = None

    async def past(self) -> list[LogLine]:
        """What the hosts have printed so far, in order of time."""

        async def read(remote: Remote) -> list[LogLine]:
            end = await self._seek(host := self._ids[remote])
            return last_drawn(await self._read_to(host, end), self._wanted.tail)

        each, unread = await on_each((self._remotes[host] for host in self._hosts), read)
        if unread:
            self._remark("cannot read the output of some hosts:" + by_host(unread.items()))
        return merged(list(each.values()), fold=self._wanted.fold)

    async def follow(self, until: Until) -> AsyncIterator[SPMDJob | list[LogLine]]:
        """The past, and then lines and changes of the job as they come. It controls the job if
        nobody else does, whether or not anyone takes what it yields."""
        attending = asyncio.create_task(self._steward.attend(until, self._tell))
        held = Held(len(self._hosts), fold=self._wanted.fold)
        try:
            yield await self.past()
            while not attending.done():
                self._turn_to_the_foremost()
                await asyncio.wait([attending], timeout=_TICK_SECONDS)
                for news in self._take_news():
                    held.add(news, time.monotonic())
                for due in held.take(time.monotonic()):
                    yield due
            for news in await self._last_news():
                held.add(news, time.monotonic())
            for due in held.take(math.inf):
                yield due
            await attending
            yield self._steward.job
        finally:
            for task in (attending, *self._readers.values()):
                task.cancel()

    def _tell(self, job: SPMDJob) -> None:
        """Its ending is told last, after its last lines."""
        if job is not self._told and not job.has_ended:
            self._told = job
            self._news.put_nowait(job)

    def _take_news(self) -> Iterator[SPMDJob | list[LogLine]]:
        while not self._news.empty():
            if isinstance(news := self._news.get_nowait(), list):
                self._room.release()
            yield news

    def _turn_to_the_foremost(self) -> None:
        hosts = foremost(self._steward.job, self._wanted.hosts, self._wanted.most)
        for host in self._readers.keys() - set(hosts):
            self._readers.pop(host).cancel()
        for host in set(hosts) - self._readers.keys():
            self._readers[host] = asyncio.create_task(self._keep_reading(host))
        self._hosts = hosts

    async def _keep_reading(self, host: HostId) -> None:
        remote = self._remotes[host]
        while True:
            await self._fleet.until(lambda: remote.connected)
            try:
                if host not in self._positions:
                    await self._seek(host)
                position, lines = await self._read(host, _WAIT_SECONDS)
            except HostError:
                await asyncio.sleep(_TICK_SECONDS)
                continue
            await self._room.acquire()
            self._positions[host] = position
            self._news.put_nowait(lines)

    async def _last_news(self) -> list[SPMDJob | list[LogLine]]:
        for reader in self._readers.values():
            reader.cancel()

        async def read(remote: Remote) -> list[LogLine]:
            if (host := self._ids[remote]) not in self._positions:
                await self._seek(host)
            return await self._read_to(host, math.inf)

        each, _ = await on_each((self._remotes[host] for host in self._hosts), read)
        return [*self._take_news(), *each.values()]

    async def _seek(self, host: HostId) -> int:
        """Returns where the log ends just now."""
        wanted = {"tail": self._wanted.tail, "attempt": self._wanted.attempt}
        self._positions[host], end = await self._remotes[host].ask("log_span", **wanted)
        return int(end)

    async def _read_to(self, host: HostId, end: float) -> list[LogLine]:
        found: list[LogLine] = []
        while self._positions[host] < end:
            position, lines = await self._read(host, 0)
            if position == self._positions[host]:
                break
            self._positions[host] = position
            found += lines
        return found

    async def _read(self, host: HostId, wait: float) -> tuple[int, list[LogLine]]:
        position, data = await self._remotes[host].call(
            "log", position=self._positions[host], attempt=self._wanted.attempt, wait=wait
        )
        lines = []
        for row in data.decode(errors="replace").split("\n")[:-1]:
            with contextlib.suppress(ValueError):  # A power cut can leave anything in a file.
                stamp, _, text = row.split(" ", 2)
                lines.append(as_line(host, text, float(stamp)))
        return position, lines
