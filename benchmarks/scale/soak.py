"""Restarts and finished jobs by the hundred: what has the operator kept of them?"""

import asyncio
import itertools
import json
from collections.abc import Iterator

from benchmarks.scale.client import Client, until
from benchmarks.scale.kubelets import HOSTS_PER_SLICE, add_nodes
from benchmarks.scale.process import Operator, running_operator
from benchmarks.scale.scene import Scene, new_scene
from benchmarks.scale.table import row
from spmdjob.pods.names import JOB_LABEL

WARM_UP, ROUNDS = 50, 200
_JOBS_AT_ONCE = 3
# kopf keeps a worker for an object this long after its last event.
_REST_SECONDS = 6


async def measure(client: Client) -> None:
    await add_nodes(client, HOSTS_PER_SLICE)
    names = (f"brief{number}" for number in itertools.count())
    async with new_scene(client) as scene, running_operator() as operator:
        await scene.start("lasting", HOSTS_PER_SLICE)
        await scene.train("lasting")
        taken = []
        for rounds in (WARM_UP, ROUNDS):
            brief = itertools.islice(names, rounds)
            finishing = (_finish(scene, brief) for _ in range(_JOBS_AT_ONCE))
            await asyncio.gather(_restart(scene, rounds), *finishing)
            taken.append(await _take_stock(scene, operator))
    before, after = taken
    for (what, unit), value in after.items():
        measure = f"After {ROUNDS} more restarts and finished jobs: {what}"
        row(measure, value, unit, before[what, unit], f"after {WARM_UP}", "1")


async def _restart(scene: Scene, times: int) -> None:
    for _ in range(times):
        await scene.restart("lasting")
        await scene.train("lasting")


async def _finish(scene: Scene, names: Iterator[str]) -> None:
    for name in names:
        await scene.start(name, 2, ttlSecondsAfterFinished=0)
        await scene.train(name)
        scene.fleets[name].finish()
        await until(lambda name=name: name not in scene.statuses)
        # In the garbage collector's place.
        await scene.client.delete_all(f"{scene.core}/pods", f"{JOB_LABEL}={name}")


async def _take_stock(scene: Scene, operator: Operator) -> dict[tuple[str, str], float]:
    await asyncio.sleep(_REST_SECONDS)
    megabytes = operator.megabytes()
    tasks, objects = await operator.census()
    return {
        ("memory", "MB"): megabytes,
        ("Python objects", ""): objects,
        ("sockets and files", ""): operator.open_files(),
        ("tasks", ""): tasks,
        ("status", "bytes"): len(json.dumps(scene.statuses["lasting"])),
    }
