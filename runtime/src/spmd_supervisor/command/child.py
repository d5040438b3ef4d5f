"""One copy of the command: its process, its notes, and how it ends."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace

from spmd_supervisor.command import failures, journal, processes
from spmd_supervisor.command.pipes import HeldPipes
from spmd_supervisor.command.progress import Progress
from spmd_supervisor.joining import memory
from spmd_supervisor.protocol import notes, wire
from spmd_supervisor.protocol.setup import Setup

_NOTE_BYTES = 256 * 1024
# Standard output and error.
Streams = tuple[int, int]


def attempt_folder(setup: Setup) -> tempfile.TemporaryDirectory[str]:
    """In a pod it is in the volume that holds the supervisor, since the image may be read-only."""
    parent = None if setup.local else setup.scratch or notes.VOLUME
    return tempfile.TemporaryDirectory(prefix=notes.ATTEMPT_PREFIX, dir=parent)


def spawn(
    command: list[str], env: dict[str, str], folder: str, streams: Streams, kept: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """`folder` is for its notes. Raises OSError or ValueError if the command cannot be run."""
    for_the_hook = {
        notes.FOLDER_VARIABLE: folder,
        notes.READER_VARIABLE: str(os.getpid()),
        notes.LOG_VARIABLE: " ".join(map(str, _inodes(streams))),
    }
    return subprocess.Popen(
        command,
        env={**env, **for_the_hook},
        stdin=subprocess.DEVNULL,
        stdout=streams[0],
        stderr=streams[1],
        pass_fds=kept,
        preexec_fn=os.setpgrp,
    )


def _inodes(streams: Streams) -> list[int]:
    return [os.fstat(stream).st_ino for stream in streams]


class Child:
    def __init__(self, process: subprocess.Popen[bytes], folder: str, streams: Streams) -> None:
        self._process, self.pid, self.folder = process, process.pid, folder
        self.progress = Progress(time.monotonic())
        self.failure: wire.Failure | None = None
        self.resume: wire.Resume | None = None
        self.succeeded = False
        # What it does after our SIGTERM is neither success nor failure.
        self.asked_to_end = False
        self.killed = False
        self._oom_kills = memory.oom_kills()
        self._streams, self._pipes = streams, HeldPipes(_inodes(streams))

    @property
    def returned(self) -> int | None:
        """The exit code, or minus the signal, once it has ended."""
        return self._process.returncode

    def excuse_a_kill(self) -> None:
        """The kernel has killed a standby for memory, which says nothing about this process."""
        self._oom_kills += 1

    def expect_to_end(self, alive: set[int]) -> None:
        """It is about to be sent SIGTERM."""
        self.asked_to_end = True
        if self.returned is None:
            self._pipes.hold(notes.main_pids(self.folder) & alive, *self._streams)

    def read_notes(self, now: float) -> None:
        # The runtime rewrites this note in place, so a single read could be half old.
        note = notes.read(self.folder, notes.PROGRESS, 256)
        if note and note == notes.read(self.folder, notes.PROGRESS, 256):
            self.progress.saw_note(note, now)
        if self.resume is None and (note := notes.read(self.folder, notes.RESUMED, _NOTE_BYTES)):
            with contextlib.suppress(wire.WireError):
                self.resume = wire.decode(wire.Resume, note)
        if self.failure is None and not self.asked_to_end and not self.succeeded:
            self.failure = self._noted(notes.FAILURE)

    def ended(self, returned: int) -> None:
        self.read_notes(time.monotonic())
        self._process.returncode = returned
        self._pipes.pass_on()
        if self.failure is not None or self.asked_to_end:
            return
        out_of_memory = memory.oom_kills() > self._oom_kills
        if returned == 0 and notes.exists(self.folder, notes.INTERRUPTED):
            self.failure = failures.interrupted(time.time())
        elif returned == 0:
            self.failure = self._hidden_failure(out_of_memory)
            self.succeeded = self.failure is None
        # One that was already dying when we killed it keeps its own exit status.
        elif out_of_memory or not (self.killed and returned == -signal.SIGKILL):
            exception = self._noted(notes.EXCEPTION)
            self.failure = failures.from_exit(
                returned, time.time(), out_of_memory=out_of_memory, exception=exception
            )

    def explain_with(self, output_tail: str) -> None:
        if self.failure is not None and not self.failure.detail:
            self.failure = replace(self.failure, detail=output_tail)

    def _hidden_failure(self, out_of_memory: bool) -> wire.Failure | None:
        events = notes.read(self.folder, notes.JOURNAL, journal.MOST_BYTES)
        if len(events) == journal.MOST_BYTES:
            return None  # Without its end, programs would seem to have vanished.
        accounted_for = {self.pid, *processes.of_command(processes.parents())}
        pid = journal.failed_trainer(events.decode(errors="replace"), accounted_for)
        if pid is None:
            return None
        noted = self._noted(f"{pid}{notes.FAILURE_SUFFIX}")
        return noted or failures.vanished(time.time(), out_of_memory=out_of_memory)

    def _noted(self, name: str) -> wire.Failure | None:
        note = notes.read(self.folder, name, _NOTE_BYTES)
        return failures.from_note(note) if note else None
