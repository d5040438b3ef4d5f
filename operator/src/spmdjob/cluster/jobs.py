"""A task for each job that is not at rest, so that one job never holds up another."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence

from spmdjob.api.base import API_VERSION, PLURAL
from spmdjob.api_server import ApiError, paths_in
from spmdjob.cluster.backend import ClusterBackend
from spmdjob.cluster.context import Context
from spmdjob.cluster.monitoring import metrics
from spmdjob.control.loop import Loop

_log = logging.getLogger(__name__)
_RELIST_SECONDS = 15

_Key = tuple[str, str]


class Jobs:
    def __init__(self, context: Context, namespaces: Sequence[str]) -> None:
        self._context = context
        self._paths = paths_in(namespaces, f"/apis/{API_VERSION}", PLURAL)
        self._tasks: dict[_Key, tuple[ClusterBackend, asyncio.Task[None]]] = {}
        self._versions: dict[_Key, str] = {}
        self._watch_behind_since: float | None = None
        self.problem: str | None = "SPMDJobs have not been listed yet"

    @property
    def watch_behind_seconds(self) -> float:
        """How long ago a list first found a change of which the watch has said nothing since."""
        since = self._watch_behind_since
        return 0 if since is None else time.monotonic() - since

    def watched(self, namespace: str, name: str, version: str | None) -> None:
        """The version is None for a deletion."""
        self._watch_behind_since = None
        self._saw((namespace, name), version)

    def wake(self, namespace: str, name: str) -> None:
        if running := self._tasks.get((namespace, name)):
            running[0].news.set()

    async def keep_listing(self) -> None:
        """kopf's watch can lose a deletion, or go silent for a minute."""
        while True:
            try:
                await self._list()
                self.problem = None
            except ApiError as error:
                self.problem = f"cannot list SPMDJobs: {error}"
                _log.warning("%s", self.problem)
            await asyncio.sleep(2 if self.problem else _RELIST_SECONDS)

    async def close(self) -> None:
        tasks = [task for _, task in self._tasks.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _list(self) -> None:
        known = dict(self._versions)
        listed: dict[_Key, str | None] = dict.fromkeys(known)
        for path in self._paths:
            async for page in self._context.api.pages(path, {}, metadata_only=True):
                for metadata in (item["metadata"] for item in page["items"] or []):
                    listed[metadata["namespace"], metadata["name"]] = metadata["resourceVersion"]
        for key, version in listed.items():
            # What the watch has spoken of meanwhile is newer than the list.
            if version != known.get(key) and self._versions.get(key) == known.get(key):
                if version is not None and self._watch_behind_since is None:
                    self._watch_behind_since = time.monotonic()
                self._saw(key, version)

    def _saw(self, key: _Key, version: str | None) -> None:
        if version is None:
            self._versions.pop(key, None)
            metrics.forget_job(*key)
        else:
            self._versions[key] = version
        if key in self._tasks:
            self._tasks[key][0].saw_version(version)
        elif version is not None:
            backend = ClusterBackend(self._context, *key)
            self._tasks[key] = backend, asyncio.create_task(self._run(key, backend))

    async def _run(self, key: _Key, backend: ClusterBackend) -> None:
        try:
            with contextlib.closing(backend):
                await Loop(backend, metrics.PASS_SECONDS.time).run()
        finally:
            del self._tasks[key]
