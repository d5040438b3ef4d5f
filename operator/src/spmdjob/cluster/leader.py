"""What the Lease's holder runs: kopf, the copy of the cluster, and the jobs' tasks."""

import asyncio
import logging
from collections.abc import Iterator
from typing import Any

import kopf

from spmdjob.api.base import API_VERSION, GROUP, PLURAL, VERSION
from spmdjob.cluster.api import Api, ApiError
from spmdjob.cluster.controller import Context
from spmdjob.cluster.jobs import Jobs
from spmdjob.cluster.keys import load_key
from spmdjob.cluster.view import View
from spmdjob.gang.manifests import Installer

_log = logging.getLogger(__name__)
_WATCH_UNREADY_SECONDS = 30
# kopf notices a silent watch after 70 s by itself. Only a restart cures a longer one.
_WATCH_DEAD_SECONDS = 180


class Leader:
    def __init__(self, api: Api, installer: Installer, namespace: str, key_name: str) -> None:
        self._api, self._installer = api, installer
        self._namespace, self._key_name = namespace, key_name
        self._view = View(api, self._pods_changed)
        self._jobs: Jobs | None = None
        self._problem: str | None = "starting"

    def unready(self) -> Iterator[str | None]:
        yield self._problem
        yield from (mirror.problem for mirror in self._view.mirrors)
        yield self._jobs.problem if self._jobs else None
        yield self._watch_problem(_WATCH_UNREADY_SECONDS)

    def dead(self) -> Iterator[str | None]:
        yield self._watch_problem(_WATCH_DEAD_SECONDS)

    async def run(self, stop: asyncio.Event) -> None:
        """Until `stop`, which SIGTERM sets. If any part fails, the whole does."""
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(mirror.run()) for mirror in self._view.mirrors]
            starting = group.create_task(self._start())
            stopping = group.create_task(stop.wait())
            await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                self._jobs = jobs = starting.result()
                tasks.append(group.create_task(jobs.keep_listing()))
                try:
                    await _run_kopf(jobs, stop)
                finally:
                    await jobs.close()
            for task in [*tasks, starting, stopping]:
                task.cancel()

    async def _start(self) -> Jobs:
        while True:
            try:
                # kopf looks for the resource once, so it must be there first.
                await self._api.request("GET", f"/apis/{API_VERSION}")
                key = await load_key(self._api, self._namespace, self._key_name)
                break
            except ApiError as error:
                self._problem = f"cannot find the CRD or load the key: {error}"
                _log.warning("%s", self._problem)
                await asyncio.sleep(2)
        self._problem = None
        # An empty copy would look like the loss of every pod.
        for mirror in self._view.mirrors:
            await mirror.filled.wait()
        return Jobs(Context(self._api, self._view, self._installer, key))

    def _pods_changed(self, namespace: str, name: str) -> None:
        if self._jobs:
            self._jobs.pods_changed(namespace, name)

    def _watch_problem(self, patience: float) -> str | None:
        behind = self._jobs.watch_behind_seconds if self._jobs else 0
        return f"the watch on SPMDJobs is {behind:.0f} s behind" if behind > patience else None


async def _run_kopf(jobs: Jobs, stop: asyncio.Event) -> None:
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
        registry=registry, settings=settings, standalone=True, clusterwide=True, stop_flag=stop
    )
