"""A connection to each of a job's machines, redialled until closed, and what each last said."""

import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from spmdjob.ssh.naming.machine import Machine
from spmdjob.ssh.naming.site import Site
from spmdjob.ssh.reaching.troubles import Trouble
from spmdjob.ssh.reaching.tunnel import HostError, Reply, Tunnel, Unreachable

_Result = TypeVar("_Result")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _REJECTED_PAUSE_SECONDS = 0.25, 3, 60
_TRIES_IN_A_CROWD = 8
# How much longer than the first machine the others are waited for.
_LATE_SECONDS = 5


class Remote:
    def __init__(self, index: int, machine: Machine, fleet: "Fleet") -> None:
        self.index, self.machine, self.name, self._fleet = index, machine, machine.name, fleet
        # How the attended job stands there, as last heard. Empty if the job is not there.
        self.sight: dict[str, Any] | None = None
        self.connected = False
        # Why it is not. None until the first try has failed.
        self.trouble: Trouble | None = None
        self.silent_since = time.time()
        self.hurry = asyncio.Event()
        self._tunnel: Tunnel | None = None

    async def call(self, op: str, data: bytes = b"", /, **arguments: object) -> Reply:
        """Raises HostError."""
        if self._tunnel is None:
            raise Unreachable(self.trouble or Trouble("no answer"))
        return await self._tunnel.call(op, data, **arguments)

    async def ask(self, op: str, /, **arguments: object) -> Any:
        return (await self.call(op, **arguments))[0]

    async def keep_connected(self) -> None:
        failures, may_share = 0, True
        while True:
            try:
                python = self._fleet.site.python
                trouble = await self._use(await Tunnel.open(self.machine, python, shared=may_share))
                # A connection that the user's ssh shares may be what has died.
                failures, may_share = 0, False
            except Unreachable as error:
                trouble, may_share = error.trouble, not may_share
            failures += 1
            if self.trouble or not trouble.passing or failures > _TRIES_IN_A_CROWD:
                self.trouble = trouble
                self._fleet.changed()
            pause = min(_FIRST_PAUSE_SECONDS * failures, _LONGEST_PAUSE_SECONDS)
            if trouble.rejected:
                pause = min(pause * failures**2, _REJECTED_PAUSE_SECONDS)
            self.hurry.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.hurry.wait(), pause * random.uniform(0.5, 1))

    async def _use(self, tunnel: Tunnel) -> Trouble:
        self._tunnel = tunnel
        attending = asyncio.create_task(self._attend(tunnel))
        try:
            self.trouble = await tunnel.follow(self._see)
            return self.trouble
        finally:
            attending.cancel()
            if self.connected:
                self.connected, self.silent_since = False, time.time()
            self._tunnel = None
            self._fleet.changed()
            await tunnel.close()

    async def _attend(self, tunnel: Tunnel) -> None:
        name = await asyncio.shield(self._fleet.job_name)
        try:
            if name is not None:
                await tunnel.call("attend", name=name, index=self.index)
            self.connected, self.trouble = True, None
        except HostError as error:
            self.trouble = Trouble(str(error))
        self._fleet.changed()

    def _see(self, sight: dict[str, Any] | None) -> None:
        if sight is not None and sight != self.sight:
            self.sight = sight
            self._fleet.changed()


class Fleet:
    """It dials at once, so that the logins take place while the caller finds out the job's name."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.remotes = [Remote(i, machine, self) for i, machine in enumerate(site.machines)]
        self.job_name: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self.watchers: set[Callable[[], None]] = set()
        self._tasks = [asyncio.create_task(remote.keep_connected()) for remote in self.remotes]

    @property
    def connected(self) -> list[Remote]:
        return [remote for remote in self.remotes if remote.connected]

    def changed(self) -> None:
        for watcher in list(self.watchers):
            watcher()

    async def until(self, holds: Callable[[], object], seconds: float | None = None) -> None:
        """Or until the time is up."""
        news = asyncio.Event()
        self.watchers.add(news.set)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not holds():
                        await news.wait()
                        news.clear()
        finally:
            self.watchers.discard(news.set)

    async def attend(self, job_name: str | None, *, patiently: bool) -> None:
        """Returns when each machine has answered or failed. Only `patiently` waits for all."""
        if not self.job_name.done():
            self.job_name.set_result(job_name)

        def all_tried() -> bool:
            return all(remote.connected or remote.trouble for remote in self.remotes)

        await self.until(lambda: all_tried() or (self.connected and not patiently))
        await self.until(all_tried, _LATE_SECONDS)

    async def await_return(self) -> None:
        """When all have been silent, the fault was likely here, and all come back together."""
        await self.until(lambda: self.connected)
        for remote in self.remotes:
            remote.hurry.set()
        await self.until(lambda: len(self.connected) == len(self.remotes), _LATE_SECONDS)

    def troubles(self) -> dict[Remote, str]:
        lost = (remote for remote in self.remotes if not remote.connected)
        return {remote: str(remote.trouble or "no answer") for remote in lost}

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def on_each(
    remotes: Iterable[Remote], work: Callable[[Remote], Awaitable[_Result]]
) -> tuple[dict[Remote, _Result], dict[Remote, str]]:
    """The results, and why the other hosts gave none."""
    results, errors = dict[Remote, _Result](), dict[Remote, str]()

    async def do(remote: Remote) -> None:
        try:
            results[remote] = await work(remote)
        except HostError as error:
            errors[remote] = str(error)

    await asyncio.gather(*map(do, remotes))
    return results, errors


def by_host(problems: Iterable[tuple[Remote, str]]) -> str:
    """A line for each problem, with all the hosts that have it."""
    names: dict[str, list[str]] = {}
    for remote, problem in sorted(problems, key=lambda pair: pair[0].index):
        names.setdefault(problem, []).append(remote.name)
    return "".join(f"\n  {', '.join(each)}: {problem}" for problem, each in names.items())
