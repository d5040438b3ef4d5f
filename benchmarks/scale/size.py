"""One large job: its start, its restarts and its healthy minute, and the same at a tenth of it."""

import asyncio
import statistics
from dataclasses import dataclass

from benchmarks.scale import limits
from benchmarks.scale.client import Client
from benchmarks.scale.kubelets import HOSTS_PER_SLICE, add_nodes
from benchmarks.scale.process import Writes, running_operator
from benchmarks.scale.scene import Scene, new_scene
from benchmarks.scale.table import row
from benchmarks.scale.transport import bare_transport

LARGE = min(4096, limits.most_hosts())
SMALL = LARGE // 10 // HOSTS_PER_SLICE * HOSTS_PER_SLICE
RUNS = 7
MINUTE = 60
# For the reports of the first step to be taken in.
_SETTLE_SECONDS = 0.5


@dataclass
class _Figures:
    start: float = 0
    start_cpu: float = 0
    megabytes: float = 0
    restart: float = 0
    bare_restart: float = 0
    writes: int = 0
    storm: float = 0
    bare_storm: float = 0
    storm_writes: int = 0
    healthy_share: float = 0
    healthy_writes: int = 0
    healthy_reports: int = 0


async def measure(client: Client) -> None:
    await add_nodes(client, LARGE)
    small, large = await _run(client, SMALL, MINUTE / 6), await _run(client, LARGE, MINUTE)
    hosts, tenth = f"{LARGE:,} hosts", f"at {SMALL} hosts"
    work, bare = f"{LARGE / SMALL:.2f}", "the bare transport"
    row(f"Restart {hosts}", large.restart, "s", large.bare_restart, bare, "2")
    row("The same, if every host raises", large.storm, "s", large.bare_storm, bare)
    what = "API writes from the failure to new steps"
    row(what, large.writes, "", small.writes, tenth, "5 writes")
    what = "The same, if every host raises and steps are redone"
    row(what, large.storm_writes, "", small.storm_writes, tenth, "5 writes")
    share, usual = 100 * large.healthy_share, 100 * small.healthy_share
    row(f"{hosts}, healthy: CPU", share, "% of a core", usual, tenth, "20%")
    writes, reports = large.healthy_writes, large.healthy_reports
    row(f"{hosts}, healthy: API writes in a minute", writes, "", reports, "reports", "2 writes")
    row(f"{hosts}: submission to the last `run`", large.start, "s", small.start, tenth, work)
    row(f"{hosts}: CPU for that", large.start_cpu, "s", small.start_cpu, tenth, work)
    row(f"{hosts}: restart", large.restart, "s", small.restart, tenth, work)
    row(f"{hosts}: memory above idle", large.megabytes, "MB", small.megabytes, tenth, work)


async def _run(client: Client, hosts: int, healthy_seconds: float) -> _Figures:
    figures = _Figures()
    async with new_scene(client) as scene:
        async with running_operator() as operator:
            idle, used = operator.megabytes(), operator.seconds()
            figures.start = await scene.start("job", hosts)
            figures.start_cpu = operator.seconds() - used
            await scene.train("job")
            figures.megabytes = operator.megabytes() - idle
            figures.restart, figures.writes = await restarts(scene, "job", RUNS)
            figures.storm, figures.storm_writes = await restarts(scene, "job", 3, storm=True)
            await asyncio.sleep(_SETTLE_SECONDS)
            writes, reports = Writes(), scene.fleets["job"].reports
            figures.healthy_share = await operator.share(healthy_seconds)
            figures.healthy_reports = scene.fleets["job"].reports - reports
            figures.healthy_writes = writes.count()
        figures.bare_restart, figures.bare_storm = await bare_restarts(scene, "job", RUNS)
    return figures


async def restarts(scene: Scene, name: str, runs: int, *, storm: bool = False) -> tuple[float, int]:
    """The median seconds, and the most writes from a failure until new steps have been seen."""
    seconds, counts = [], []
    for run in range(runs):
        await asyncio.sleep(_SETTLE_SECONDS)
        writes = Writes()
        seconds.append(await scene.restart(name, peers_follow=storm))
        await scene.train(name, redo=storm and run == 0)
        await asyncio.sleep(0.1)  # The server logs a request after it has answered.
        counts.append(writes.count())
    return statistics.median(seconds), max(counts)


async def bare_restarts(scene: Scene, name: str, runs: int) -> tuple[float, float]:
    """The median seconds if one host raises, and if all do."""
    seconds = {False: [], True: []}
    async with bare_transport(scene.fleets[name]):
        for storm in [False] * runs + [True] * 3:
            scene.fleets[name].train(0)
            await asyncio.sleep(_SETTLE_SECONDS)
            seconds[storm].append(await scene.restart(name, peers_follow=storm))
    return statistics.median(seconds[False]), statistics.median(seconds[True])
