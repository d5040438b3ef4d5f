"""The bare transport: a restart's messages over asyncio streams, with no decision and no API."""

import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterator

from benchmarks.scale.client import each
from benchmarks.scale.hosts import Fleet
from benchmarks.scale.process import ON_THE_NODE
from spmd_supervisor.protocol import wire
from spmdjob.cluster.leader import make_room_for_hosts
from spmdjob.decide.pace import report_seconds


@contextlib.asynccontextmanager
async def bare_transport(fleet: Fleet) -> AsyncIterator[None]:
    """A process in the operator's place, which restarts the job whenever a host fails."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *ON_THE_NODE, sys.executable, "-m", __name__, stdin=pipe, stdout=pipe
    )
    try:
        hosts = [(h.address, h.credentials.secret, h.credentials.pod_uid) for h in fleet.hosts]
        process.stdin.write(json.dumps([fleet.attempt, hosts]).encode())
        process.stdin.close()
        if not await process.stdout.readline():
            raise RuntimeError("the bare transport could not reach the hosts")
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _relay(attempt: int, hosts: list[list[str]]) -> None:
    writers, stopping, idle = [], False, set()

    def order(action: str) -> None:
        line = wire.encode(wire.Order(attempt, action))
        for writer in writers:
            writer.write(line)

    async def listen(reader: asyncio.StreamReader) -> None:
        nonlocal attempt, stopping
        async for line in reader:
            report = json.loads(line)
            if report["attempt"] != attempt:
                continue
            if report["failure"] and not stopping:
                stopping = True
                order(wire.STOP)
            if report["state"] == wire.IDLE:
                idle.add(reader)
                if len(idle) == len(hosts):
                    attempt, stopping = attempt + 1, False
                    idle.clear()
                    order(wire.RUN)

    async def dial(host: list[str]) -> None:
        address, *credentials = host
        reader, writer = await asyncio.open_connection(address, wire.PORT)
        nonce = wire.decode(wire.Challenge, await reader.readline()).nonce
        proof = wire.Credentials(*credentials).prove(wire.Answer, nonce)
        writer.write(wire.encode(wire.Answer(wire.VERSION, proof, "", report_seconds(len(hosts)))))
        await reader.readline()
        writers.append(writer)
        group.create_task(listen(reader))

    async with asyncio.TaskGroup() as group:
        await each(hosts, dial)
        print("ready", flush=True)


if __name__ == "__main__":
    make_room_for_hosts()
    asyncio.run(_relay(*json.load(sys.stdin)))
