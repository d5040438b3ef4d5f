"""Many requests for one job, a few at a time."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from spmdjob.cluster.traffic import Traffic, Window

_LOOK_SECONDS = 0.01
_Item = TypeVar("_Item")


class Batches:
    def __init__(self, traffic: Traffic, job_uid: str) -> None:
        self._traffic, self._job = traffic, job_uid

    async def give_way(self) -> None:
        while self._traffic.must_yield(self._job, time.monotonic()):
            await asyncio.sleep(_LOOK_SECONDS)

    async def for_each(
        self, items: Collection[_Item], send: Callable[[_Item], Awaitable[None]]
    ) -> None:
        """After an error none is begun. It is raised once those under way have ended."""
        window, answered, under_way = Window(len(items)), asyncio.Event(), 0
        errors: list[Exception] = []

        async def send_one(item: _Item) -> None:
            nonlocal under_way
            began = time.monotonic()
            try:
                await send(item)
            except Exception as error:
                errors.append(error)
            window.answered(time.monotonic() - began)
            under_way -= 1
            answered.set()

        async with asyncio.TaskGroup() as group:
            for item in items:
                while under_way >= window.size(in_company=self._traffic.has_company(self._job)):
                    answered.clear()
                    await answered.wait()
                await self.give_way()
                if errors:
                    break
                under_way += 1
                group.create_task(send_one(item))
        if errors:
            raise errors[0]
