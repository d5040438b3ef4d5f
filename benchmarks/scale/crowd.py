"""A huge job beside a small one, and pods that are no job's."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Coroutine

from benchmarks.scale import limits
from benchmarks.scale.client import Client, each, until
from benchmarks.scale.kubelets import add_nodes
from benchmarks.scale.process import running_operator
from benchmarks.scale.scene import Scene, job_manifest, new_scene
from benchmarks.scale.size import bare_restarts, restarts
from benchmarks.scale.table import row
from spmdjob.api.base import Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.api.status import parse_time
from spmdjob.pods import manifests
from spmdjob.pods.scheduling import Site
from tests.testcluster.lifecycle import OPERATOR_NAMESPACE

HUGE = min(10_000, limits.most_hosts())
UNRELATED = 1000
_ALONE_SECONDS, _PAUSE_SECONDS = 30, 2
_LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{OPERATOR_NAMESPACE}/leases"


async def measure(client: Client) -> None:
    await add_nodes(client, HUGE)
    async with new_scene(client) as scene:
        async with running_operator() as operator:
            idle, used, began = operator.megabytes(), operator.seconds(), time.monotonic()
            await _create_unrelated(scene, "first")
            used, seconds = operator.seconds() - used, time.monotonic() - began
            what, after = f"While {UNRELATED:,} unrelated pods are created", operator.megabytes()
            resting = await operator.share(seconds) * seconds
            row(f"{what}: CPU", 1000 * used, "ms", 1000 * resting, "as long at rest", "1")
            row(f"{what}: memory", after, "MB", idle, "before", "1")

            renewals = await client.watch(_LEASES)
            gaps: list[float] = []
            timing = asyncio.create_task(_time_renewals(renewals, gaps))
            await scene.start("small", 2)
            await scene.train("small")
            alone = await _restarts_during(
                scene, asyncio.sleep(_ALONE_SECONDS), pause=_PAUSE_SECONDS
            )
            busy = await _restarts_during(scene, _create_unrelated(scene, "second"))
            began = time.monotonic()
            beside = await _restarts_during(scene, scene.start("huge", HUGE), pause=_PAUSE_SECONDS)
            what = f"Restart 2 hosts while {HUGE:,} are created and started"
            usual, loop = statistics.median(beside), "while a bare loop creates pods"
            row(what, usual, "s", statistics.median(busy), loop)
            row("The same", usual, "s", statistics.median(alone), "alone", "2")
            took = scene.fleets["huge"].ordered_at - began
            row(
                f"The slowest of those {len(beside)}",
                max(beside),
                "s",
                took,
                "the huge job's start",
            )

            await scene.train("huge")
            later = await _restarts_during(
                scene, asyncio.sleep(_ALONE_SECONDS), pause=_PAUSE_SECONDS
            )
            what = f"Restart 2 hosts while {HUGE:,} train"
            row(what, statistics.median(later), "s", statistics.median(alone), "alone", "2")
            restart, _ = await restarts(scene, "huge", 3)
            peak, nodes = operator.megabytes(peak=True), f"idle, with {HUGE:,} nodes"
            row(f"Peak memory at {HUGE:,} pods", peak, "MB", idle, nodes, "200 MB")
            await restarts(scene, "huge", 1, storm=True)
            timing.cancel()
            what = "The longest gap between renewals of the Lease, in all that"
            row(what, max(gaps), "s", min(gaps), "the shortest", "10 s")
        takeover = await _take_over(scene)
        bare, _ = await bare_restarts(scene, "huge", 3)
        row(f"Restart {HUGE:,} hosts", restart, "s", bare, "the bare transport")
        what = "The same, by an operator that has yet to start"
        row(what, takeover, "s", restart, "by one that runs")


async def _create_unrelated(scene: Scene, prefix: str) -> None:
    job = SPMDJob.from_manifest(job_manifest("other", 2))
    spec = manifests.pod(job, HostId(0, 1), Site("operator"))["spec"]
    pods = ({"metadata": {"name": f"{prefix}-{n}"}, "spec": spec} for n in range(UNRELATED))
    await each(pods, lambda pod: scene.client.send("POST", f"{scene.core}/pods", pod))


async def _restarts_during(scene: Scene, work: Coroutine, pause: float = 0.25) -> list[float]:
    task, seconds = asyncio.create_task(work), []
    while not task.done():
        await asyncio.sleep(pause)
        seconds.append(await scene.restart("small"))
        await scene.train("small")
    await task
    return seconds


async def _time_renewals(events: AsyncIterator[Json], gaps: list[float]) -> None:
    last = None
    async for event in events:
        renewed = parse_time(event["object"]["spec"]["renewTime"])
        gaps += [renewed - last] if last else []
        last = renewed


async def _take_over(scene: Scene) -> float:
    fleet = scene.fleets["huge"]
    attempt, began = fleet.attempt, fleet.fail()
    async with running_operator():
        await until(lambda: fleet.attempt > attempt)
    return fleet.ordered_at - began
