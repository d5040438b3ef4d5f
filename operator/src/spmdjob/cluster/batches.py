"""Many requests for one job, a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

# Enough to keep an API server busy, and few enough to leave connections for the other jobs.
_AT_A_TIME = 16
_Item = TypeVar("_Item")


async def for_each(items: Collection[_Item], send: Callable[[_Item], Awaitable[None]]) -> None:
    """After an error none is begun. It is raised once those under way have ended."""
    remaining = iter(items)
    errors: list[Exception] = []

    async def work() -> None:
        while not errors and (item := next(remaining, None)) is not None:
            try:
                await send(item)
            except Exception as error:
                errors.append(error)

    await asyncio.gather(*(work() for _ in range(min(len(items), _AT_A_TIME))))
    if errors:
        raise errors[0]
