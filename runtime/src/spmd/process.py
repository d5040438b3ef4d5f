"""What a process that has joined a job does about its children and its own failure."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from spmd.launch import Rendezvous

# Holds "<pid> <seat>" once a process has joined, so that its children know that the seat is taken.
_SEAT = "SPMD_SEAT"


def _seat(rendezvous: Rendezvous | None) -> str:
    # The script's own call may have chosen another port than `find_rendezvous` does.
    return f"{rendezvous.process_id}/{rendezvous.processes}" if rendezvous else "alone"


def take_seat(rendezvous: Rendezvous | None) -> None:
    os.environ[_SEAT] = f"{os.getpid()} {_seat(rendezvous)}"


def an_ancestor_has_joined(rendezvous: Rendezvous | None) -> bool:
    pid, _, seat = os.environ.get(_SEAT, "").partition(" ")
    return seat == _seat(rendezvous) and pid != str(os.getpid())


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
