"""Tells the sidecar, when it asks, where the script is and whether it can go on by itself."""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import sys
import threading
import traceback
from typing import NamedTuple

BUSY, WAITS, ENDED = "busy", "waits", "ended"
_SPMD = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_LIBRARIES = (_SPMD + os.sep, os.path.dirname(os.__file__) + os.sep, "<frozen")
_INSTALLED = ("/site-packages/", "/dist-packages/", "/spmd_supervisor/")
# Code that returns only once the other hosts have called it too.
_MEETINGS = ("/torch/distributed/distributed_c10d.py", f"{_SPMD}/peers/")
# The answer needs the interpreter, which native code may be holding.
_ANSWER_SECONDS = 5


class Whereabouts(NamedTuple):
    state: str
    # Such as "train.py:12". It is empty if that is not known.
    line: str


def answer(asked: socket.socket) -> None:
    """On a thread of the script's process."""
    with contextlib.suppress(OSError):
        while asked.recv(1):
            asked.sendall(json.dumps(_now()).encode() + b"\n")


def ask(asking: socket.socket) -> Whereabouts:
    """In the sidecar."""
    with contextlib.suppress(OSError, IndexError):
        while select.select([asking], [], [], 0)[0] and asking.recv(65536):
            pass  # An answer that came too late.
        asking.sendall(b"?")
        if select.select([asking], [], [], _ANSWER_SECONDS)[0]:
            return Whereabouts(*json.loads(asking.recv(65536).splitlines()[-1]))
    return Whereabouts(BUSY, "")


def _now() -> Whereabouts:
    if not any(thread.is_alive() and not thread.daemon for thread in threading.enumerate()):
        return Whereabouts(ENDED, "")
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(innermost)]
    return of_stack(stack)


def of_stack(stack: list[tuple[str, int]]) -> Whereabouts:
    """From files and lines, innermost first. The line is the innermost of the user's own."""
    waits = any(meeting in file for file, _ in stack for meeting in _MEETINGS)
    own = [
        (file, line)
        for file, line in stack
        if not file.startswith(_LIBRARIES) and not any(part in file for part in _INSTALLED)
    ]
    file, line = own[0] if own else stack[-1]
    return Whereabouts(WAITS if waits else BUSY, f"{os.path.basename(file)}:{line}")
