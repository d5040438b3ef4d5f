"""Saves that no step number calls for: when some time has passed, and when a person asks.

Only the first host reads its clock and looks for the request. It raises an alarm, which all hosts
hear at the same call of `save`. Until then, a call sends nothing and waits for nobody.
"""

from __future__ import annotations

import logging
import math
import numbers
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from spmd.peers.alarm import LOOK_SECONDS as ALARM_SECONDS
from spmd.peers.alarm import Alarm
from spmd.peers.group import Peers
from spmd.threads import started

_log = logging.getLogger("spmd")

REQUEST = "spmd-save-now"
LOOK_SECONDS = 2.0
# By all hosts together. One process answers them, beside its training.
_LOOKS_A_SECOND = 500


def checked_seconds(seconds: Any) -> float | None:
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ValueError(f"every_seconds is {seconds!r}; use a number above 0, or None")
    return float(seconds)


class Prompts:
    """All hosts make the same calls, but for `close`. `folder` is the path of the checkpoints."""

    def __init__(self, folder: Any, peers: Peers, seconds: float | None) -> None:
        self._request, self._peers = folder / REQUEST, peers
        self._seconds = math.inf if seconds is None else seconds
        self._due_at = time.monotonic() + self._seconds
        self._alarm: Alarm | None = None
        self._watcher: threading.Thread | None = None
        self._closed = threading.Event()
        # A request is seen, then has a save under way, and then is removed.
        self._is_asked = self._has_request = False

    def want_a_save(self) -> bool:
        if self._watcher is None and self._peers.leads:
            self._watcher = started("spmd-save-now", self._watch)
        if len(self._peers.members) == 1:
            return self._is_raised()
        if self._alarm is None:
            self._peers.any("the wait for a timed save", False)  # An aside needs a round before it.
            aside = self._peers.aside()
            assert aside is not None
            seconds = max(ALARM_SECONDS, len(self._peers.members) / _LOOKS_A_SECOND)
            self._alarm = Alarm(aside, "a timed save", self._is_raised, "spmd-save-alarm", seconds)
        if not self._alarm.is_heard():
            return False
        self._silence()
        return True

    @contextmanager
    def saving(self) -> Iterator[Callable[[], None]]:
        """Around the start of any save. It gives what to call once that save is committed."""
        self._due_at = math.inf
        was_asked = self._is_asked
        if was_asked:
            self._is_asked = False
        try:
            yield self._remove_request if was_asked else lambda: None
        finally:
            self._due_at = time.monotonic() + self._seconds

    def close(self) -> None:
        self._closed.set()
        self._silence()

    def _is_raised(self) -> bool:
        return self._peers.leads and (self._is_asked or time.monotonic() >= self._due_at)

    def _silence(self) -> None:
        alarm, self._alarm = self._alarm, None
        if alarm is not None:
            alarm.close()

    def _watch(self) -> None:
        while not self._closed.wait(LOOK_SECONDS):
            with suppress(Exception):  # The next save tells of a store that goes on failing.
                if not self._has_request and self._request.exists():
                    self._has_request = self._is_asked = True

    def _remove_request(self) -> None:
        try:
            with suppress(FileNotFoundError):
                self._request.unlink()
        except OSError as error:
            _log.warning("cannot remove %s, so it now asks for no save: %s", self._request, error)
        else:
            self._has_request = False
