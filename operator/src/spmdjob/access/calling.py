"""Blocking calls on coroutines, which run in a thread of their own.

So they work in a notebook, whose own loop is running, and go on while the caller is held up.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Caller:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def call(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After a KeyboardInterrupt, it is still running.

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


async def step(source: AsyncIterator[_Result], deadline: float | None = None) -> list[_Result]:
    """The next item, or none at the end."""
    try:
        async with asyncio.timeout_at(deadline):
            return [await anext(source)]
    except StopAsyncIteration:
        return []


async def end_other_tasks() -> None:
    # One that was cancelled already may be undoing its work, as an interrupted `submit` does.
    undoing = [task for task in asyncio.all_tasks() if task.cancelling()]
    await asyncio.gather(*undoing, return_exceptions=True)
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_asyncgens()
