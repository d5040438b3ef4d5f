"""Carries a link to a supervisor through its machine's ssh connection."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from spmdjob.control.connection import Connection
from spmdjob.ssh.reaching.fleet import Remote
from spmdjob.ssh.reaching.tunnel import HostError, Unreachable

_CHUNK = 64 * 1024
_carrying: set[asyncio.Task[None]] = set()


async def dial(remote: Remote, instance: str, factory: Callable[[], Connection]) -> Connection:
    try:
        await remote.ask("dial", instance=instance)
    except HostError as error:
        raise OSError(error.trouble.what if isinstance(error, Unreachable) else error) from None
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    task = asyncio.create_task(_carry(remote, ours))
    _carrying.add(task)
    task.add_done_callback(_carrying.discard)
    return (await asyncio.get_running_loop().create_connection(factory, sock=theirs))[1]


async def _carry(remote: Remote, end: socket.socket) -> None:
    """Each way has one piece under way at a time, so a slow reader slows its own writer alone."""
    loop = asyncio.get_running_loop()

    async def outwards() -> None:
        with contextlib.suppress(HostError, OSError):
            while data := await loop.sock_recv(end, _CHUNK):
                await remote.call("tell", data)

    async def inwards() -> None:
        with contextlib.suppress(HostError, OSError):
            while data := (await remote.call("hear"))[1]:
                await loop.sock_sendall(end, data)

    ways = [asyncio.create_task(outwards()), asyncio.create_task(inwards())]
    with end:
        try:
            await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for way in ways:
                way.cancel()
            await asyncio.wait(ways)
