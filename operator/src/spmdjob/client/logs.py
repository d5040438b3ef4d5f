"""The output of a job's hosts as one stream, across restarts and replaced pods."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from spmd_supervisor.protocol.wording import attempt_mark
from spmdjob.access.folding import LogLine
from spmdjob.access.hosts import foremost
from spmdjob.access.lines import Held, Wanted, last_drawn, merged
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.api.status import Status
from spmdjob.api_server import ApiError
from spmdjob.client import jobs
from spmdjob.client.connection import Connection, Refused
from spmdjob.client.hosts import as_pods, pods_request, read_pods
from spmdjob.client.pod_log import PodLog
from spmdjob.decide.world import name_hosts
from spmdjob.pods.status import Pod

_AT_A_TIME = 16
_TICK_SECONDS = 0.1
_RETRY_SECONDS = 1
# How long after a job has ended its pods' last lines are waited for.
_LAST_LINES_SECONDS = 10
_BATCHES_HELD = 64
_TAIL_GROWTH = 16


class Logs:
    def __init__(self, connection: Connection, job: SPMDJob, wanted: Wanted) -> None:
        self._connection, self._job, self._wanted = connection, job, wanted
        self._hosts = set(foremost(job, wanted.hosts, wanted.most))
        self._watching: asyncio.Task[None] | None = None
        self._needed = True
        self._logs: dict[str, PodLog] = {}
        self._readers: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._pods: dict[HostId, Pod] = {}
        self._news: asyncio.Queue[SPMDJob | list[LogLine] | Exception] = asyncio.Queue(
            _BATCHES_HELD
        )

    async def past(self) -> list[LogLine]:
        """What the hosts have printed so far, in order of time."""
        self._pods = await read_pods(self._connection, self._job, self._hosts)
        seats, unread = asyncio.Semaphore(_AT_A_TIME), dict[HostId, ApiError]()

        async def read(pod: Pod, tail: int | None) -> list[LogLine]:
            log = self._logs[pod.uid] = PodLog(self._job, pod, tail)
            found = []
            async with seats:
                try:
                    async for lines in log.read(self._connection.api, follow=False):
                        found += lines
                except ApiError as error:
                    if error.status == 403:
                        raise Refused(str(error)) from None
                    unread[pod.id] = error
            chosen = self._choose(log, found) if found else []
            if tail and len(found) >= tail and len(chosen) < (self._wanted.tail or 0):
                return await read(pod, _TAIL_GROWTH * tail)  # Old states of a bar took their place.
            return chosen

        # Which attempt a line is of shows only from the start of the log.
        tail = self._wanted.tail if self._wanted.attempt is None else None
        each = await asyncio.gather(*(read(p, tail) for p in self._pods.values() if _has_log(p)))
        if unread:
            hosts = name_hosts(self._job.name, unread)
            self._connection.remark(f"cannot read the output of {hosts}: {unread[min(unread)]}")
        return merged(each, fold=self._wanted.fold)

    async def follow(self, *, needed: bool) -> AsyncIterator[SPMDJob | list[LogLine]]:
        """The past, and then lines and changes of the job as they come, until it has ended. Output
        that is not `needed` is done without if the caller may not read it."""
        self._needed = needed
        try:
            if self._hosts:
                yield await self.past()
                self._watching = self._start(self._follow_pods(), needed=needed)
        except Refused as error:
            self._do_without(error, needed=needed)
        self._start(self._follow_job(), needed=True)
        try:
            async for news in self._in_order():
                yield news
        finally:
            for task in self._tasks:
                task.cancel()

    async def _in_order(self) -> AsyncIterator[SPMDJob | list[LogLine]]:
        """The news, until the job has ended and its last lines are in, or an error has come."""
        held = Held(len(self._hosts), fold=self._wanted.fold)
        ending: SPMDJob | Exception | None = None
        give_up = math.inf
        while True:
            news = await self._next_news()
            now = time.monotonic()
            if isinstance(news, Exception) or (isinstance(news, SPMDJob) and news.has_ended):
                ending = news
            elif news is not None:
                held.add(news, now)
            if ending is not None:
                if news is not None:  # While lines still come, the wait starts again.
                    give_up = now + (_LAST_LINES_SECONDS if isinstance(ending, SPMDJob) else 0)
                if self._news.empty() and (now >= give_up or self._all_read()):
                    break
            for due in held.take(now):
                yield due
        for due in held.take(math.inf):
            yield due
        if isinstance(ending, Exception):
            raise ending
        yield ending

    async def _next_news(self) -> SPMDJob | list[LogLine] | Exception | None:
        """None after a tick with no news, since what is held may have come due."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TICK_SECONDS):
                return await self._news.get()
        return None

    def _all_read(self) -> bool:
        reading = any(not reader.done() for reader in self._readers.values())
        return not reading and all(pod.ending or pod.deleted for pod in self._pods.values())

    def _start(self, work: Coroutine[Any, Any, None], *, needed: bool) -> asyncio.Task[None]:
        async def reporting_errors() -> None:
            try:
                try:
                    await work
                except Refused as error:
                    self._do_without(error, needed=needed)
            except Exception as error:
                await self._news.put(error)

        task = asyncio.create_task(reporting_errors())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: work.close())  # It may be cancelled before it has begun.
        return task

    def _do_without(self, error: Refused, *, needed: bool) -> None:
        if needed:
            raise error
        if self._hosts:
            self._connection.remark(f"the hosts' output is not shown: {error}")
        self._hosts, self._pods = set(), {}

    async def _follow_job(self) -> None:
        async for job in jobs.watch(self._connection, jobs.Ref.to(self._job)):
            if self._hosts and len(self._wanted.hosts) > self._wanted.most:
                self._turn_to(set(foremost(job, self._wanted.hosts, self._wanted.most)))
            # After an outage, the watch on the pods may be the later one to come back.
            if job.has_ended and self._hosts:
                self._see(await read_pods(self._connection, job, self._hosts))
            await self._news.put(job)

    def _turn_to(self, hosts: set[HostId]) -> None:
        """A pod's log remembers how far it has been read, should its slice come back."""
        if hosts == self._hosts or self._watching is None:
            return
        for uid in [uid for uid in self._readers if self._logs[uid].pod.id not in hosts]:
            self._readers.pop(uid).cancel()
        self._watching.cancel()
        self._hosts, self._pods = hosts, {i: pod for i, pod in self._pods.items() if i in hosts}
        self._watching = self._start(self._follow_pods(), needed=self._needed)

    async def _follow_pods(self) -> None:
        parsed: dict[str, dict[HostId, Pod]] = {}
        async for manifests in self._connection.follow(*pods_request(self._job, self._hosts)):
            versions = {m["metadata"]["resourceVersion"]: m for m in manifests.values()}
            parsed = {v: parsed.get(v) or as_pods([m], self._hosts) for v, m in versions.items()}
            pods = (entry for one in parsed.values() for entry in one.items())
            self._see({host: pod for host, pod in pods if host in self._hosts})

    def _see(self, pods: dict[HostId, Pod]) -> None:
        self._pods = pods
        for pod in filter(_has_log, pods.values()):
            log = self._logs.setdefault(pod.uid, PodLog(self._job, pod, None))
            log.pod = pod
            if pod.uid not in self._readers:
                self._readers[pod.uid] = self._start(self._follow_log(log), needed=self._needed)

    async def _follow_log(self, log: PodLog) -> None:
        """Other errors are not told of: if they are the API server's, the watches meet them too."""
        while (pod := self._pods.get(log.pod.id)) and pod.uid == log.pod.uid:
            try:
                async for lines in log.read(self._connection.api, follow=not pod.ending):
                    await self._news.put([line for n, line in lines if self._is_wanted(n)])
                if pod.ending:
                    return
                pause = _TICK_SECONDS
            except ApiError as error:
                if error.status == 403 and not self._connection.is_warming_up:
                    raise Refused(str(error)) from None
                pause = _RETRY_SECONDS
            await asyncio.sleep(pause)

    def _is_wanted(self, attempt: int) -> bool:
        return self._wanted.attempt in (None, attempt)

    def _choose(self, log: PodLog, found: list[tuple[int, LogLine]]) -> list[LogLine]:
        status = self._job.for_slice(log.pod.id.slice).status or Status()
        leading = _leading_attempt(status, log.pod, [line for _, line in found])
        log.attempt = max(log.attempt, leading)
        lines = [line for attempt, line in found if self._is_wanted(max(attempt, leading))]
        return last_drawn(lines, self._wanted.tail)


def _leading_attempt(status: Status, pod: Pod, lines: list[LogLine]) -> int:
    """The kubelet keeps only the end of a long log, so its first marks may be gone."""
    before_a_mark = (mark - 1 for line in lines if (mark := attempt_mark(line.text)))
    ended_earlier = [f.attempt + 1 for f in status.failures if f.time < lines[0].time]
    by_time = min(max(ended_earlier, default=0), status.attempt)
    return max(pod.first_attempt, next(before_a_mark, by_time))


def _has_log(pod: Pod) -> bool:
    return pod.running or pod.ending is not None
