"""Runs the measures that use simulated hosts. It must itself run inside the test cluster."""

import asyncio
import contextlib
import gc
import sys

from benchmarks.scale import creation, crowd, limits, many, size, soak
from benchmarks.scale.client import Client
from benchmarks.scale.stage import cleared_stage
from benchmarks.scale.table import row
from spmdjob.cluster.leader import make_room_for_hosts
from tests.testcluster import cgroups

# In this order, since nodes are only ever added.
MEASURES = {"creation": creation, "many": many, "soak": soak, "size": size, "crowd": crowd}


def _stop_when_input_closes() -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    loop.add_reader(sys.stdin, lambda: (loop.remove_reader(sys.stdin), task.cancel()))


async def _run(names: list[str]) -> None:
    guard = limits.Guard()
    _stop_when_input_closes()
    async with contextlib.aclosing(Client()) as client, asyncio.TaskGroup() as group:
        watching = group.create_task(guard.watch())
        for name, module in MEASURES.items():
            if name in names:
                await module.measure(client)
        watching.cancel()
    peak, cap = guard.peak_bytes / 1e9, limits.cap_bytes() / 1e9
    row("Peak memory of the whole cluster and run", peak, "GB", cap, "the cap")


def main(names: list[str]) -> None:
    cgroups.join_for_memory("benchmark")
    make_room_for_hosts()
    # A full collection here would stop every host at once.
    gc.set_threshold(10_000, 10, 10**6)
    try:
        with cleared_stage():
            asyncio.run(_run(names))
    except* limits.Stopped as stopped:
        fix = "Set SCALE_HOSTS lower, or SCALE_MEMORY_GB higher"
        sys.exit(f"The benchmark stopped itself: {stopped.exceptions[0]}. {fix}.")
    except* asyncio.CancelledError:
        sys.exit("The benchmark was interrupted.")


if __name__ == "__main__":
    main(sys.argv[1:])
