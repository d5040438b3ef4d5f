"""Keeps a standby out of the running attempt's way, and leaves no sign of that afterwards."""

from __future__ import annotations

import contextlib
import os
import select
import threading
import time

from ...protocol import standby

_NAME, _OOM_SCORE = "/proc/self/comm", "/proc/self/oom_score_adj"
_WORK_SECONDS = 0.05
# A host that trains on its CPUs has no idle time, and its standby would never be ready.
_IDLE_SECONDS = 5


class Priority:
    """It takes only idle time, if it may. Otherwise it rests for as long as it has worked.

    An unprivileged process, such as a pod's, can never undo `nice`, nor leave SCHED_IDLE.
    """

    def __init__(self, pipe: int) -> None:
        """`pipe` is readable once the standby is needed."""
        self._pipe, self._rested = pipe, time.monotonic()
        self._idle_until = self._rested + _IDLE_SECONDS
        self._original = {path: _read(path) for path in (_NAME, _OOM_SCORE)}
        _write(_NAME, "spmd-preloading")
        _write(_OOM_SCORE, "1000")
        self._policy = self._usual = os.sched_getscheduler(0)
        self._use(os.SCHED_IDLE if _may_leave_idle() else os.SCHED_BATCH)

    def rest(self) -> None:
        now, is_idle = time.monotonic(), self._policy == os.SCHED_IDLE
        if now - self._rested < _WORK_SECONDS:
            return
        if select.select([self._pipe], [], [], 0 if is_idle else now - self._rested)[0]:
            self._use(self._usual)
        elif now > self._idle_until:
            self._use(os.SCHED_BATCH)
        self._rested = time.monotonic()

    def ready(self) -> None:
        self._use(self._usual)
        _write(_NAME, "spmd-standby")

    def restore(self) -> None:
        self._use(self._usual)
        for path, text in self._original.items():
            _write(path, text)
        self._original = {}

    def _use(self, policy: int) -> None:
        if policy != self._policy and self._usual == os.SCHED_OTHER:
            self._policy = policy
            standby.schedule(os.getpid(), policy)


def _may_leave_idle() -> bool:
    outcome = []

    def try_it() -> None:
        with contextlib.suppress(OSError):
            for policy in (os.SCHED_IDLE, os.SCHED_OTHER):
                os.sched_setscheduler(0, policy, os.sched_param(0))
            outcome.append(True)

    thread = threading.Thread(target=try_it, daemon=True)
    thread.start()
    thread.join(1)  # On a busy host, an idle thread may wait long for its turn.
    return bool(outcome)


def _read(path: str) -> str:
    with open(path) as file:
        return file.read().removesuffix("\n")


def _write(path: str, text: str) -> None:
    with contextlib.suppress(OSError), open(path, "w") as file:
        file.write(text)
