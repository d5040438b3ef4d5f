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


class Priority:
    def __init__(self, pipe: int) -> None:
        """`pipe` is readable once the standby is needed."""
        self._pipe, self._rested = pipe, time.monotonic()
        self._original = {path: _read(path) for path in (_NAME, _OOM_SCORE)}
        _write(_NAME, "spmd-preloading")
        _write(_OOM_SCORE, "1000")
        # An unprivileged process can never undo `nice`, nor leave SCHED_IDLE. It rests instead.
        self._is_lowered = os.sched_getscheduler(0) == os.SCHED_OTHER
        self._is_idle = self._is_lowered and _may_leave_idle()
        if self._is_lowered:
            standby.schedule(os.getpid(), os.SCHED_IDLE if self._is_idle else os.SCHED_BATCH)

    def rest(self) -> None:
        if (worked := time.monotonic() - self._rested) < _WORK_SECONDS:
            return
        if select.select([self._pipe], [], [], 0 if self._is_idle else worked)[0]:
            self._raise()
        self._rested = time.monotonic()

    def ready(self) -> None:
        self._raise()
        _write(_NAME, "spmd-standby")

    def restore(self) -> None:
        self._raise()
        for path, text in self._original.items():
            _write(path, text)
        self._original = {}

    def _raise(self) -> None:
        if self._is_lowered:
            self._is_lowered = False
            standby.schedule(os.getpid(), os.SCHED_OTHER)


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
