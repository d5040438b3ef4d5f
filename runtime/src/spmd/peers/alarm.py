"""An alarm that any host may raise, and that all hear at the same check.

Until it is raised, a check sends nothing. A thread on each host looks at a bell in the store. Once
that has rung, each host holds back its next check and posts how many it has passed. All hear the
alarm at the first check that none has passed. The thread posts, and not the check, because a host
may be in a collective that waits for one that is holding back.
"""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from spmd.errors import PeerError
from spmd.peers.group import Aside, Left
from spmd.threads import join, started

LOOK_SECONDS = 0.25
# How long the script gets to come to a check, and raise another host's failure there.
_FAILURE_SECONDS = 5.0


class Alarm:
    """`is_raised` tells whether this host raises it. Any thread may call that."""

    def __init__(
        self,
        peers: Aside,
        topic: str,
        is_raised: Callable[[], bool],
        thread: str = "spmd-alarm",
        look_seconds: float = LOOK_SECONDS,
    ) -> None:
        self._look_seconds = look_seconds
        self._peers, self._topic, self._is_raised = peers, topic, is_raised
        self._changed = threading.Condition()
        self._passed = 0
        self._has_posted = self._is_settled = False
        self._heard_at: int | None = None
        self._error: Exception | None = None
        self._thread = started(thread, self._watch)
        atexit.register(self._close_at_exit)

    def is_heard(self) -> bool:
        """All hosts must check equally often. An alarm may come too late for their last check."""
        with self._changed:
            if self._has_posted or self._is_raised():
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._is_settled)
            if self._error is not None:
                raise self._error
            self._passed += 1
            return self._heard_at is not None and self._passed > self._heard_at

    def close(self) -> None:
        atexit.unregister(self._close_at_exit)
        self._stop_watching()

    def _close_at_exit(self) -> None:
        """The bell ends the others' watch, which would take the end of our store for a failure."""
        if self._thread.is_alive():  # It is not in a fork.
            with suppress(Exception):
                self._peers.ring()
            self._stop_watching()

    def _stop_watching(self) -> None:
        self._peers.cancel()
        with self._changed:
            self._changed.notify_all()
        join(self._thread)

    def _watch(self) -> None:
        try:
            with self._peers:
                self._wait_for_the_bell()
                with self._changed:
                    self._has_posted = True
                self._heard_at = self._peers.settle(self._topic, self._passed, _most)
        except Left:
            pass  # A host has made its last check, so there is none left that all will make.
        except Exception as error:
            self._error = error
        finally:
            with self._changed:
                self._is_settled = True
                self._changed.notify_all()
        if isinstance(self._error, PeerError):
            self._fail_unless_closed(self._error)

    def _fail_unless_closed(self, error: PeerError) -> None:
        """The script may be in a collective with the failed host, which nothing else would end."""
        with self._changed:
            is_closed = self._changed.wait_for(lambda: self._peers.is_cancelled, _FAILURE_SECONDS)
        if not is_closed:
            sys.excepthook(PeerError, error, error.__traceback__)  # In a job, this exits.

    def _wait_for_the_bell(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._is_raised() or self._peers.is_cancelled, self._look_seconds
                )
            if self._peers.has_rung():
                return
            if self._is_raised():
                self._peers.ring()
                return


def _most(passed: dict[str, int]) -> int:
    return max(passed.values())
