"""Waits for the DNS names that the command needs. A new pod's name lags, and caches go stale.

If every host looked up every name, a slice would ask its DNS the square of its size. So each host
checks a few, and every name is checked by some. Hosts wait for each other at the coordinator
before they dial their peers, so by then all names have been seen to resolve.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable, Iterable, Mapping

from spmd_supervisor.protocol.wire import MAX_NAMES

_RETRY_SECONDS = 0.2


def neighbours(env: Mapping[str, str]) -> list[str]:
    """This host's share of its slice's names: its own, and those that follow it in the list."""
    peers = [name for name in env.get("TPU_WORKER_HOSTNAMES", "").split(",") if name]
    own = int(env.get("SPMD_HOST_ID", 0))
    return (peers[own:] + peers[:own])[:MAX_NAMES]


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
