"""Waits for the DNS names that the command needs. A new pod's name lags, and caches go stale."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable, Iterable, Mapping

_RETRY_SECONDS = 0.2


async def await_names(
    names: Iterable[str], addresses: Mapping[str, str], on_wait: Callable[[str], None]
) -> None:
    """Return once all `names` resolve, and those in `addresses` to that very address."""
    for name in dict.fromkeys([*addresses, *names]):
        while problem := await _problem(name, addresses.get(name)):
            on_wait(problem)
            await asyncio.sleep(_RETRY_SECONDS)


async def _problem(name: str, expected: str | None) -> str:
    try:
        answers = await asyncio.get_running_loop().getaddrinfo(name, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return f"waiting for the name {name} to resolve"
    found = sorted({str(answer[4][0]) for answer in answers})
    if expected is not None and expected not in found:
        return f"waiting for the name {name} to resolve to {expected}, not {', '.join(found)}"
    return ""
