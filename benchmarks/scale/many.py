"""Many small jobs at once, against a tenth as many."""

import asyncio
import time

from benchmarks.scale.client import Client, each
from benchmarks.scale.kubelets import add_nodes
from benchmarks.scale.process import running_operator
from benchmarks.scale.scene import new_scene
from benchmarks.scale.table import row

FEW, MANY = 50, 500
HOSTS = 2
_HEALTHY_SECONDS = 10


async def measure(client: Client) -> None:
    await add_nodes(client, HOSTS)
    few, many = await _run(client, FEW), await _run(client, MANY)
    for (what, unit), value in many.items():
        row(f"{MANY} jobs: {what}", value, unit, few[what, unit], f"for {FEW}", f"{MANY // FEW}")


async def _run(client: Client, count: int) -> dict[tuple[str, str], float]:
    names = [f"job{number}" for number in range(count)]
    async with new_scene(client) as scene, running_operator() as operator:
        idle, used, began = operator.megabytes(), operator.seconds(), time.monotonic()
        await each(names, lambda name: scene.submit(name, HOSTS))
        for name in names:
            await scene.started(name)
        start = max(fleet.ordered_at for fleet in scene.fleets.values()) - began
        used = operator.seconds() - used
        await asyncio.gather(*map(scene.train, names))
        share = await operator.share(_HEALTHY_SECONDS)
        return {
            ("submission to the last `run`", "s"): start,
            ("CPU for that", "s"): used,
            ("CPU while healthy", "% of a core"): 100 * share,
            ("memory above idle", "MB"): operator.megabytes() - idle,
        }
