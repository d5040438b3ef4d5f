"""Turning a SIGTERM on any host into one moment at which all hosts stop."""

from __future__ import annotations

import os
import signal
import threading
from typing import Protocol

from spmd.gang import Gang


class Notice(Protocol):
    def has_come(self) -> bool:
        """All hosts must ask equally often. The answer turns true at the same call on each."""

    def close(self) -> None: ...


class SignalNotice:
    """Catches SIGTERM, and asks the other hosts at every call whether they have."""

    def __init__(self, gang: Gang) -> None:
        self._gang = gang
        self._pid = os.getpid()
        self._caught = False
        self._installed = threading.current_thread() is threading.main_thread()
        if self._installed:
            self._previous = signal.signal(signal.SIGTERM, self._catch)

    def _catch(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:
            # A forked worker inherits this handler, and its pool ends it with SIGTERM.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._caught = True

    def has_come(self) -> bool:
        return self._gang.any("a check for SIGTERM", self._caught)

    def close(self) -> None:
        if self._installed:
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)
