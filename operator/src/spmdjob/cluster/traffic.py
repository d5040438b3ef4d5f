"""How a job with many requests to make leaves room for the others.

A restart is two writes in a row, so it takes as long as the API server's queue, and a large job
that is being created could keep that queue full for minutes. So while other jobs train, a batch of
requests is kept from building a queue, and while one of them restarts, it waits.
"""

import math

from spmdjob.api.status import Phase

# Enough to keep an API server busy, and few enough to leave connections for the other jobs.
MOST_AT_A_TIME = 16
FEWEST_AT_A_TIME = 1
# A request that takes this many times as long as the batch's quickest has stood in a queue.
_QUEUED = 2
_STEP = 0.5
# A restart that takes longer is waiting for something else.
_RIGHT_OF_WAY_SECONDS = 0.25


class Window:
    """How many of a batch's requests may be under way. A distant server gets many, since it answers
    as fast with more. One that is short of cores gets few."""

    def __init__(self, requests: int) -> None:
        self._size, self._quickest = float(FEWEST_AT_A_TIME), math.inf
        # One short batch, such as the pods that a restart replaces, builds no lasting queue.
        self._is_brief = requests <= MOST_AT_A_TIME

    def answered(self, seconds: float) -> None:
        self._quickest = min(self._quickest, seconds)
        step = -_STEP if seconds > _QUEUED * self._quickest else _STEP
        self._size = min(max(self._size + step, FEWEST_AT_A_TIME), MOST_AT_A_TIME)

    def size(self, *, in_company: bool) -> int:
        return int(self._size) if in_company and not self._is_brief else MOST_AT_A_TIME


class Traffic:
    """Which jobs train or restart. Jobs go by their UIDs."""

    def __init__(self) -> None:
        self._under_way: set[str] = set()
        self._restarting: set[str] = set()
        self._first: set[str] = set()
        self._since = -math.inf

    def note(self, job: str, phase: Phase | None, now: float) -> None:
        """The phase is None for a job that has gone."""
        restarts = phase is Phase.RESTARTING
        if restarts and job not in self._restarting:
            # The others wait for at most half the time, however many jobs fail.
            if now >= self._since + 2 * _RIGHT_OF_WAY_SECONDS:
                self._since, self._first = now, set()
            self._first.add(job)
        (self._restarting.add if restarts else self._restarting.discard)(job)
        trains = restarts or phase is Phase.RUNNING
        (self._under_way.add if trains else self._under_way.discard)(job)

    def has_company(self, job: str) -> bool:
        return len(self._under_way) > (job in self._under_way)

    def must_yield(self, job: str, now: float) -> bool:
        if now >= self._since + _RIGHT_OF_WAY_SECONDS or job in self._first:
            return False
        return not self._first.isdisjoint(self._restarting)
