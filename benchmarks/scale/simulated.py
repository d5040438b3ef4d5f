"""Runs the measures that use simulated hosts. It must itself run inside the test cluster."""

import asyncio
import contextlib
import gc
import sys

from benchmarks.scale import creation, crowd, many, size, soak
from benchmarks.scale.client import Client
from benchmarks.scale.stage import cleared_stage
from spmdjob.cluster.leader import make_room_for_hosts

# In this order, since nodes are only ever added.
MEASURES = {"creation": creation, "many": many, "soak": soak, "size": size, "crowd": crowd}


async def _run(names: list[str]) -> None:
    async with contextlib.aclosing(Client()) as client:
        for name, module in MEASURES.items():
            if name in names:
                await module.measure(client)


def main(names: list[str]) -> None:
    make_room_for_hosts()
    # A full collection here would stop every host at once.
    gc.set_threshold(10_000, 10, 10**6)
    with cleared_stage():
        asyncio.run(_run(names))


if __name__ == "__main__":
    main(sys.argv[1:])
