"""A task for each job that is not at rest, so that one job's trouble never holds up another."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Sequence

from pydantic import ValidationError

from spmdjob.api.base import API_VERSION, PLURAL
from spmdjob.api.job import SPMDJob
from spmdjob.api_server import ApiError, job_path, paths_in
from spmdjob.cluster import logs, metrics
from spmdjob.cluster.controller import Context, Controller
from spmdjob.cluster.records import Outdated, refuse

_log = logging.getLogger(__name__)
_RELIST_SECONDS = 15
_MAX_BACKOFF_SECONDS = 8
_VERSIONS_KEPT = 8

_Key = tuple[str, str]


class _Task:
    def __init__(self, context: Context, key: _Key) -> None:
        self._context, self._key = context, key
        self._controller: Controller | None = None
        self._wake = asyncio.Event()
        self._must_read = True
        # The watch echoes our own writes, sometimes late and sometimes before they are answered.
        self._held_versions: deque[str] = deque(maxlen=_VERSIONS_KEPT)
        self._other_versions: set[str | None] = set()

    def wake(self) -> None:
        self._wake.set()

    def saw_version(self, version: str | None) -> None:
        if version not in self._held_versions:
            self._other_versions.add(version)
            self.wake()

    async def run(self) -> None:
        failures = 0
        try:
            while True:
                self._wake.clear()
                rest = 0.0
                try:
                    with metrics.PASS_SECONDS.time():
                        rest, failures = await self._pass(), 0
                except Outdated:
                    self._must_read = True
                except Exception as error:
                    self._report(error)
                    await asyncio.sleep(min(0.25 * 2**failures, _MAX_BACKOFF_SECONDS))
                    self._must_read, failures = True, min(failures + 1, 10)
                self._compare_versions()
                if rest == math.inf and not self._must_read:
                    return
                if self._controller:
                    await asyncio.sleep(self._controller.not_before - time.monotonic())
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0 if self._must_read else rest):
                        await self._wake.wait()
        finally:
            self._hold(None)

    def _report(self, error: Exception) -> None:
        metrics.count_pass_error(error)
        held, reason = self._controller, "PassFailed"
        fields = logs.about(held.job, reason) if held else logs.about_name(*self._key, reason)
        _log.warning("%s", error, exc_info=not isinstance(error, ApiError), extra=fields)

    def _compare_versions(self) -> None:
        held = self._controller and self._controller.job.metadata.resource_version
        if held and held not in self._held_versions:
            self._held_versions.append(held)
        self._must_read |= not self._other_versions.issubset(self._held_versions)
        self._other_versions.clear()

    async def _pass(self) -> float:
        self._compare_versions()
        if self._must_read:
            self._must_read = False
            self._hold(await self._read())
            self._compare_versions()
        return await self._controller.reconcile() if self._controller else math.inf

    async def _read(self) -> SPMDJob | None:
        stored = await self._context.api.get(job_path(*self._key))
        if stored is None or "deletionTimestamp" in stored["metadata"]:
            metrics.forget_job(*self._key)
            return None
        try:
            job = SPMDJob.from_server(stored)
        except ValidationError as error:
            metrics.saw_unreadable_job(*self._key)
            if "status" not in stored:
                await refuse(self._context.api, stored, error)
            fields = logs.about_name(*self._key, "Unreadable")
            _log.warning("the job is left alone, since it cannot be read: %s", error, extra=fields)
            return None
        metrics.saw_job(job)
        return job

    def _hold(self, job: SPMDJob | None) -> None:
        held = self._controller
        if held and job and held.job.metadata.uid == job.metadata.uid:
            held.job = job
            return
        if held:
            held.close()
        self._controller = Controller(self._context, job, self.wake) if job else None


class Jobs:
    def __init__(self, context: Context, namespaces: Sequence[str]) -> None:
        self._context = context
        self._paths = paths_in(namespaces, f"/apis/{API_VERSION}", PLURAL)
        self._tasks: dict[_Key, tuple[_Task, asyncio.Task[None]]] = {}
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
            running[0].wake()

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
            task = _Task(self._context, key)
            self._tasks[key] = task, asyncio.create_task(self._run(key, task))

    async def _run(self, key: _Key, task: _Task) -> None:
        try:
            await task.run()
        finally:
            del self._tasks[key]
