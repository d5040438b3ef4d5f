"""What one pod's connection may cost. The pod is the other end of a pair of sockets."""

import asyncio
import contextlib
import socket

import pytest

from spmdjob.control.connection import Connection


@contextlib.asynccontextmanager
async def following(patience=60):
    """The pod's socket, the lines that are passed on, and the task that ends with the link."""
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    loop, heard = asyncio.get_running_loop(), asyncio.Queue()
    _, connection = await loop.create_connection(lambda: Connection(patience), sock=ours)
    with theirs, contextlib.closing(connection):
        task = asyncio.create_task(connection.follow(heard.put_nowait))
        yield theirs, heard, task
        task.cancel()


def test_only_the_newest_whole_line_is_passed_on_and_a_split_one_is_joined():
    async def scenario():
        async with following() as (pod, heard, _):
            pod.send(b"old\nnew\nun")
            assert await heard.get() == b"new"
            pod.send(b"finished\n")
            assert await heard.get() == b"unfinished"

    asyncio.run(scenario())


def test_a_flood_is_read_no_faster_than_a_megabyte_a_second_and_to_its_end():
    async def scenario():
        loop = asyncio.get_running_loop()
        async with following() as (pod, heard, _):
            began, flood = loop.time(), b"{}\n" * 200_000 + b"last\n"
            await loop.sock_sendall(pod, flood)
            while await heard.get() != b"last":
                pass
            assert loop.time() - began > 0.3

    asyncio.run(scenario())


def test_a_line_that_never_ends_counts_as_silence():
    async def scenario():
        async with following(patience=0.1) as (pod, _, task):
            with contextlib.suppress(OSError):
                while not task.done():
                    pod.send(b"x")
                    await asyncio.sleep(0.03)
            with pytest.raises(TimeoutError):
                await task

    asyncio.run(scenario())
