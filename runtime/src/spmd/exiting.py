"""How a process of a job ends when its script raises."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any


def exit_at_once_on_exceptions(tell_peers: Callable[[BaseException], None] | None = None) -> None:
    """A framework's exit handlers wait for the other hosts, which are waiting for this one."""
    report, pid = sys.excepthook, os.getpid()

    def report_and_exit(*exception: Any) -> None:
        report(*exception)
        if os.getpid() == pid and not (sys.flags.inspect or hasattr(sys, "ps1")):
            try:
                sys.stderr.flush()
                sys.stdout.flush()
                if tell_peers is not None:
                    tell_peers(exception[1])
            finally:
                os._exit(130 if exception[0] is KeyboardInterrupt else 1)

    sys.excepthook = report_and_exit
