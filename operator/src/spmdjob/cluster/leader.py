"""What the Lease's holder runs: kopf, the copy of the cluster, and the jobs' tasks."""

import asyncio
import gc
import logging
import resource
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import kopf

from spmdjob.api.base import API_VERSION, GROUP, PLURAL, VERSION
from spmdjob.api_server import Api, ApiError
from spmdjob.cluster.context import Context
from spmdjob.cluster.jobs import Jobs
from spmdjob.cluster.keys import load_key
from spmdjob.cluster.monitoring import metrics
from spmdjob.cluster.view import View
from spmdjob.pods.scheduling import Site

_log = logging.getLogger(__name__)
_WATCH_UNREADY_SECONDS = 30
# kopf notices a silent watch after 70 s by itself. Only a restart cures a longer one.
_WATCH_DEAD_SECONDS = 180


@dataclass(frozen=True)
class Settings:
    site: Site
    # Where the key is kept, and under which name.
    namespace: str
    key_name: str
    # Empty for all namespaces.
    watched: Sequence[str]
    placement_seconds: float


class Leader:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api, self._settings = api, settings
        self._view = View(api, settings.site, settings.watched, self._wake)
        self._jobs: Jobs | None = None
        self._problem: str | None = "starting"

    def unready(self) -> Iterator[str | None]:
        yield self._problem
        yield from (mirror.problem for mirror in self._view.mirrors if not mirror.optional)
        yield self._jobs.problem if self._jobs else None
        yield self._watch_problem(_WATCH_UNREADY_SECONDS)

    def dead(self) -> Iterator[str | None]:
        yield self._watch_problem(_WATCH_DEAD_SECONDS)

    async def run(self, stop: asyncio.Event) -> None:
        """Until `stop`, which SIGTERM sets. If any part fails, the whole does."""
        make_room_for_hosts()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(mirror.run()) for mirror in self._view.mirrors]
            starting = group.create_task(self._start())
            stopping = group.create_task(stop.wait())
            await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                self._jobs = jobs = starting.result()
                metrics.WATCH_LAG.set_function(lambda: jobs.watch_behind_seconds)
                tasks.append(group.create_task(jobs.keep_listing()))
                try:
                    await _run_kopf(jobs, self._settings.watched, stop)
                finally:
                    await jobs.close()
            for task in [*tasks, starting, stopping]:
                task.cancel()

    async def _start(self) -> Jobs:
        settings = self._settings
        while True:
            try:
                # kopf looks for the resource once, so it must be there first.
                await self._api.request("GET", f"/apis/{API_VERSION}")
                key = await load_key(self._api, settings.namespace, settings.key_name)
                break
            except ApiError as error:
                self._problem = f"cannot find the CRD or load the key: {error}"
                _log.warning("%s", self._problem)
                await asyncio.sleep(2)
        self._problem = None
        # An empty copy would look like the loss of every pod.
        for mirror in self._view.mirrors:
            await mirror.filled.wait()
        context = Context(self._api, self._view, settings.site, key, settings.placement_seconds)
        return Jobs(context, settings.watched)

    def _wake(self, namespace: str, name: str) -> None:
        if self._jobs:
            self._jobs.wake(namespace, name)

    def _watch_problem(self, patience: float) -> str | None:
        behind = self._jobs.watch_behind_seconds if self._jobs else 0
        return f"the watch on SPMDJobs is {behind:.0f} s behind" if behind > patience else None


def make_room_for_hosts() -> None:
    # Each takes a socket, and a container may start with a soft limit of 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A pass makes an object for each, which at the default of 700 brings on full collections.
    gc.set_threshold(10_000)


async def _run_kopf(jobs: Jobs, namespaces: Sequence[str], stop: asyncio.Event) -> None:
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**arguments: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**arguments)

    # Only `on.event`: kopf's other handlers write annotations and finalizers to the object.
    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def wake(event: kopf.RawEvent, **_: Any) -> None:
        metadata: Any = event["object"]["metadata"]
        version = None if event["type"] == "DELETED" else metadata["resourceVersion"]
        jobs.watched(metadata["namespace"], metadata["name"], version)

    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # It would need rights on namespaces and CRDs.
    settings.posting.enabled = False
    settings.watching.chunk_size = 500
    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
        stop_flag=stop,
    )
