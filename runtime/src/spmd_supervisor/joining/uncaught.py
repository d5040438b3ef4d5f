"""What a process of a job does when its script raises, before any exit handler runs.

A framework's exit handlers wait for the other hosts, which are waiting for this one. JAX's wait
300 s, and then abort, losing the exit code.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from types import TracebackType


def on_exception(act: Callable[[BaseException], None]) -> None:
    """Call `act` once the traceback is printed and earlier acts are done, but not in a fork."""
    earlier, pid = sys.excepthook, os.getpid()

    def excepthook(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        earlier(kind, error, trace)
        if os.getpid() == pid:
            act(error)

    sys.excepthook = excepthook


def exit_at_once(tell_peers: Callable[[BaseException], None] | None = None) -> None:
    """For a process that may have no supervisor to end it."""

    def leave(error: BaseException) -> None:
        if sys.flags.inspect or hasattr(sys, "ps1"):
            return
        try:
            flush_output()
            if tell_peers is not None:
                tell_peers(error)
        finally:
            os._exit(130 if type(error) is KeyboardInterrupt else 1)

    on_exception(leave)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
