"""Tells the supervisor what a main process is and how it ends, and answers requests for stacks.

The exit is no way to learn of a failure: a framework's exit handlers wait for the other hosts, and
a wrapper may drop the exit code.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import sys
import time

from ..joining import seats, uncaught
from ..protocol import notes
from . import endings


class Witness:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._born = os.getpid()
        # A fork inherits all of these, and is no main process until `_watch` says so.
        self._pid: int | None = None
        self._is_the_command = self._joined = self._told = self._followed = False
        self._recorded: set[str] = set()

    def started(self) -> None:
        """This is the outermost Python process."""
        self._watch()
        notes.remove(self._folder, notes.EXCEPTION)  # The command has got over any earlier one.
        self._record(notes.STARTS)
        if sys.argv[:1] == ["-c"]:
            self._record(notes.INLINE)
        if _is_piped():
            self._record(notes.PIPED)
            self._follow()

    def loaded(self) -> None:
        """This process has imported a framework. A pool's worker may do that before its parent."""
        is_a_worker = os.getpid() != self._born or _was_spawned()
        if not is_a_worker and not seats.LOADED.is_an_ancestors():
            seats.LOADED.take()
            self._watch()
            self._record(notes.LOADS)
            self._follow()

    def trains(self) -> None:
        """This process has started `spmd`, or PyTorch/XLA's SPMD mode."""
        if not seats.TRAINING.is_an_ancestors():
            self._train(with_peers=os.environ.get("SPMD_NUM_PROCESSES", "1") != "1")

    def joined(self) -> None:
        """This process has joined JAX's rendezvous."""
        self._train(with_peers=True)
        # In case the script replaces sys.excepthook. This runs before JAX's own exit handler.
        atexit.register(self._tell_last_exception)

    def is_training(self) -> bool:
        return notes.TRAINS in self._recorded

    def reads(self) -> None:
        """This process reads a Loader's examples, so a stall may lie in it."""
        if self._pid != os.getpid():
            self._answer_for_stacks(notes.READER_STACKS_SUFFIX)

    def _train(self, *, with_peers: bool) -> None:
        with contextlib.suppress(Exception):
            self._watch()
            # Its peers cannot go on without it, so its end is the end of the attempt.
            self._joined |= with_peers
            if notes.TRAINS not in self._recorded:
                seats.LOADED.take()
                seats.TRAINING.take()
                self._record(notes.TRAINS)
            self._follow()

    def _watch(self) -> None:
        """Make this process a main one."""
        if self._pid == os.getpid():
            return
        self._pid, self._recorded = os.getpid(), set()
        self._joined = self._told = False
        # The supervisor makes the command a process group's leader.
        has_no_wrapper = str(os.getppid()) == os.environ.get(notes.READER_VARIABLE)
        self._is_the_command = has_no_wrapper and os.getpgrp() == self._pid
        self._answer_for_stacks(notes.STACKS_SUFFIX)
        uncaught.on_exception(self._tell_exception)
        endings.prepare()

    def _answer_for_stacks(self, suffix: str) -> None:
        # faulthandler answers from C, so it works while native code holds the interpreter.
        path = os.path.join(self._folder, f"{os.getpid()}{suffix}")
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(notes.STACKS_SIGNAL, descriptor, all_threads=True)

    def _follow(self) -> None:
        """Report every way of ending, unless the supervisor will see it, and in good time."""
        if self._followed or (self._is_the_command and not self._joined):
            return
        self._followed = True
        atexit.register(self._record, notes.ENDS)
        atexit.register(self._tell_last_exception)
        endings.on_exit(self._tell_exit)

    def _record(self, event: str) -> None:
        if os.getpid() == self._pid and event not in self._recorded:
            self._recorded.add(event)
            notes.append(self._folder, notes.JOURNAL, f"{self._pid} {event}\n")

    def _tell_last_exception(self) -> None:
        # A test runner also sets sys.last_value, and then leaves through SystemExit.
        if notes.ENDS not in self._recorded:
            self._tell_exception(getattr(sys, "last_value", None))

    def _tell_exception(self, error: BaseException | None) -> None:
        if error is None:
            return
        with contextlib.suppress(Exception):
            import traceback

            lines = traceback.format_exception(type(error), error, error.__traceback__)
            summary = f"{type(error).__name__}: {error}".removesuffix(": ")
            is_hopeless = getattr(error, "no_restart_can_help", None) is True
            reason = "CannotRun" if is_hopeless else "Exception"
            self._tell(notes.RAISES, reason, 1, summary, "".join(lines))

    def _tell_exit(self, code: object) -> None:
        if isinstance(code, int) and code % 256:
            self._tell(notes.EXITS, "ExitCode", code % 256, f"exit code {code % 256}", "")
        elif not isinstance(code, int) and code is not None:
            self._tell(notes.EXITS, "ExitCode", 1, f"exit code 1: {code}", "")
        self._record(notes.ENDS)

    def _tell(self, event: str, reason: str, exit_code: int, summary: str, detail: str) -> None:
        if os.getpid() != self._pid or self._told:
            return
        import json

        self._told = True
        uncaught.flush_output()
        note = json.dumps([reason, time.time(), exit_code, summary[:1000], detail[-16000:]])
        if self._joined or self._is_the_command:
            # A launcher's own exception says only that its trainer failed.
            if not notes.exists(self._folder, notes.FAILURE):
                notes.write(self._folder, notes.FAILURE, note)
            return
        notes.write(self._folder, f"{self._pid}{notes.FAILURE_SUFFIX}", note)
        self._record(event)
        if event == notes.RAISES:
            notes.write(self._folder, notes.EXCEPTION, note)


def _is_piped() -> bool:
    """Whether the output goes to another program, whose exit code a shell takes for this one's."""
    import stat

    with contextlib.suppress(OSError):
        output = os.fstat(1)
        to_the_log = str(output.st_ino) in os.environ.get(notes.LOG_VARIABLE, "").split()
        return stat.S_ISFIFO(output.st_mode) and not to_the_log
    return False


def _was_spawned() -> bool:
    """By `multiprocessing`, which sets `_inheriting` while a new process imports the script."""
    process = sys.modules.get("multiprocessing.process")
    if process is None:
        return False
    return process.parent_process() is not None or hasattr(process.current_process(), "_inheriting")
