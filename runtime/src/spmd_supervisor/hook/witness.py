"""Tells the supervisor how a main process fails, when it fails, and answers requests for stacks.

The exit comes too late to learn from, since a framework's exit handlers wait for the other hosts.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import gc
import os
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from ..joining import uncaught
from ..protocol import notes


class Witness:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._pid: int | None = None
        self._joined = False
        self._told = False

    def watch(self) -> None:
        """Make this process a main one."""
        if self._pid == os.getpid():
            return
        self._pid = os.getpid()
        # faulthandler answers from C, so it works while native code holds the interpreter.
        path = os.path.join(self._folder, f"{self._pid}{notes.STACKS_SUFFIX}")
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(notes.STACKS_SIGNAL, descriptor, all_threads=True)
        uncaught.on_exception(self._tell_exception)
        if sys.version_info < (3, 12):
            # Now, and not on joining, since a script may import the name before then.
            sys.exit = _exit_with_an_exception

    def joined(self) -> None:
        """This process has joined JAX's rendezvous, so its end is the end of the attempt."""
        with contextlib.suppress(Exception):
            self.watch()
            self._joined = True
            # In case the script replaces sys.excepthook. This runs before JAX's own exit handler.
            atexit.register(lambda: self._tell_exception(getattr(sys, "last_value", None)))
            _on_system_exit(self._tell_exit)

    def _tell_exception(self, error: BaseException | None) -> None:
        # A test runner also sets sys.last_value, and then leaves through SystemExit.
        if error is None or self._told:
            return
        with contextlib.suppress(Exception):
            import traceback

            lines = traceback.format_exception(type(error), error, error.__traceback__)
            summary = f"{type(error).__name__}: {error}".removesuffix(": ")
            self._tell("Exception", 1, summary, "".join(lines))

    def _tell_exit(self, code: object) -> None:
        self._told = True
        if isinstance(code, int):
            if code % 256:
                self._tell("ExitCode", code % 256, f"exit code {code % 256}", "")
        elif code is not None:
            self._tell("ExitCode", 1, f"exit code 1: {code}", "")

    def _tell(self, reason: str, exit_code: int, summary: str, detail: str) -> None:
        import json

        if os.getpid() != self._pid:
            return
        self._told = True
        uncaught.flush_output()
        note = [reason, time.time(), exit_code, summary[:1000], detail[-16000:]]
        # The supervisor makes the command a process group's leader.
        decisive = self._joined or os.getpgrp() == self._pid
        notes.write(self._folder, notes.FAILURE if decisive else notes.EXCEPTION, json.dumps(note))


def _exit_with_an_exception(status: object = None, /) -> NoReturn:
    """Before Python 3.12, sys.exit may never build the SystemExit that `_on_system_exit` needs."""
    raise SystemExit(status)


def _on_system_exit(tell: Callable[[object], None]) -> None:
    """Call `tell` with the code of the SystemExit that ends the interpreter.

    Python has no hook for this: it calls no excepthook, and hides the code from exit handlers. But
    it does read the exception's `code`, and is the only reader with no Python frame. So `code`
    becomes a property that does just what it did, and notices that one reading.
    """
    (members,) = gc.get_referents(SystemExit.__dict__)
    original = members["code"]

    def define(descriptor: object) -> None:
        members["code"] = descriptor
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()

    def read(error: SystemExit) -> object:
        code = original.__get__(error)
        if sys._getframe().f_back is None:
            with contextlib.suppress(Exception):
                tell(code)
        return code

    define(property(read, original.__set__, original.__delete__))
    atexit.register(define, original)
