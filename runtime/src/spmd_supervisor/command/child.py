"""One copy of the command: its process, its notes, and how it ends."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from dataclasses import replace

from spmd_supervisor.command import failures, processes
from spmd_supervisor.command.progress import Progress
from spmd_supervisor.protocol import notes, wire

_NOTE_BYTES = 256 * 1024


class Child:
    def __init__(
        self, command: list[str], env: dict[str, str], folder: str, stdout: int, stderr: int
    ) -> None:
        """Raises OSError or ValueError if the command cannot be run."""
        os.mkdir(folder)
        self.folder = folder
        self.progress = Progress(time.monotonic())
        self.failure: wire.Failure | None = None
        self.succeeded = False
        # What it does after our SIGTERM is neither success nor failure.
        self.asked_to_end = False
        self.killed = False
        self._oom_kills = processes.oom_kills()
        self._process = subprocess.Popen(
            command,
            env={**env, notes.FOLDER_VARIABLE: folder, notes.READER_VARIABLE: str(os.getpid())},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            preexec_fn=os.setpgrp,
        )
        self.pid = self._process.pid

    @property
    def returned(self) -> int | None:
        """The exit code, or minus the signal, once it has ended."""
        return self._process.returncode

    def read_notes(self, now: float) -> None:
        # The runtime rewrites this note in place, so a single read could be half old.
        note = notes.read(self.folder, notes.PROGRESS, 256)
        if note and note == notes.read(self.folder, notes.PROGRESS, 256):
            self.progress.saw_note(note, now)
        if self.failure is None and not self.asked_to_end and not self.succeeded:
            self.failure = self._noted(notes.FAILURE)

    def ended(self, returned: int) -> None:
        self.read_notes(time.monotonic())
        self._process.returncode = returned
        if self.failure is not None or self.asked_to_end:
            return
        out_of_memory = processes.oom_kills() > self._oom_kills
        if returned == 0 and notes.exists(self.folder, notes.INTERRUPTED):
            self.failure = failures.interrupted(time.time())
        elif returned == 0:
            self.succeeded = True
        # One that was already dying when we killed it keeps its own exit status.
        elif out_of_memory or not (self.killed and returned == -signal.SIGKILL):
            exception = self._noted(notes.EXCEPTION)
            self.failure = failures.from_exit(
                returned, time.time(), out_of_memory=out_of_memory, exception=exception
            )

    def explain_with(self, output_tail: str) -> None:
        if self.failure is not None and not self.failure.detail:
            self.failure = replace(self.failure, detail=output_tail)

    def _noted(self, name: str) -> wire.Failure | None:
        note = notes.read(self.folder, name, _NOTE_BYTES)
        return failures.from_note(note) if note else None
