"""One pod's log, read in as many requests as it takes, with no line lost or repeated."""

from collections import Counter, deque
from collections.abc import AsyncIterator
from datetime import datetime

from spmd_supervisor.protocol.wording import attempt_mark
from spmdjob.access.folding import LogLine
from spmdjob.access.lines import as_line
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import format_time
from spmdjob.api.template import MAIN
from spmdjob.api_server import Api, core_path
from spmdjob.pods.status import Pod

_LONGEST_LINE = 1024 * 1024
# A request can start only at a whole second, and the two streams' stamps are not quite in order.
_OVERLAP_SECONDS = 1


class PodLog:
    def __init__(self, job: SPMDJob, pod: Pod, tail: int | None) -> None:
        self.pod, self._tail = pod, tail
        self._path = core_path(job.metadata.namespace or "", "pods", pod.id.name(job.name)) + "/log"
        self.attempt = pod.first_attempt
        self._began: float | None = None
        # The lines that a new request would send again, each by its stamp and text.
        self._recent: deque[tuple[float, int]] = deque()

    async def read(self, api: Api, *, follow: bool) -> AsyncIterator[list[tuple[int, LogLine]]]:
        """Lines not yet read, each with its attempt. Raises ApiError."""
        query = {"container": MAIN, "timestamps": "true", "follow": str(follow).lower()}
        if self._recent:
            query["sinceTime"] = format_time(self._resume_at())
        elif self._tail is not None:
            # One at least, to know where to go on from.
            query["tailLines"] = str(max(self._tail, 1))
        known = Counter(identity for _, identity in self._recent)
        unfinished, stamp = b"", b""
        async for chunk in api.chunks(self._path, query):
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            if len(unfinished) > _LONGEST_LINE:
                stamp = unfinished.partition(b" ")[0]
                lines, unfinished = [*lines, unfinished], stamp + b" "
            yield [line for raw in lines if (line := self._take(raw, known))]
        if not self._recent and not unfinished:
            self._tail = None  # It was empty, so all that comes is new.
        # While the pod runs, the rest of this line may yet come.
        if self.pod.ending and (line := self._take(unfinished, known)):
            yield [line]

    def _resume_at(self) -> int:
        return int(self._recent[-1][0]) - _OVERLAP_SECONDS

    def _take(self, raw: bytes, known: Counter[int]) -> tuple[int, LogLine] | None:
        stamp, _, text = raw.decode(errors="replace").partition(" ")
        try:
            time = datetime.fromisoformat(stamp).timestamp()
        except ValueError:
            return None  # The kubelet's own words, about a container that has gone.
        if self._began is None:
            self._began = time
        if self._tail is not None and time < self._began:
            return None
        if known[identity := hash(raw)]:
            known[identity] -= 1
            return None
        self._recent.append((time, identity))
        while self._recent[0][0] < self._resume_at() - _OVERLAP_SECONDS:
            self._recent.popleft()
        if mark := attempt_mark(text):
            self.attempt = mark
        return self.attempt, as_line(self.pod.id, text, time)
