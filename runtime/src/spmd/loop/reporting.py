"""What the runtime tells spmdjob's supervisor, through files. With no supervisor it does nothing.

An image's `spmd` and the supervisor may be of different releases, so the files' names and forms,
which `spmd_supervisor.protocol.notes` reads, are a stored format.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress

_FOLDER_VARIABLE = "SPMD_NOTES_DIR"
_NOTE_CHARACTERS = 300


class Reporter:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._notes: dict[str, int | None] = {}
        self._count = 0
        self._input_wait = 0.0
        self._has_resumed = False

    def progress(self, step: int, waited_seconds: float) -> None:
        """A batch has been handed to the script, and the job is at this step.

        One write in place, and nobody is woken, so this is cheap enough for every step.
        """
        if (note := self._note("progress")) is None:
            return
        self._count += 1
        self._input_wait += waited_seconds
        text = f'{{"step":{step},"count":{self._count},"input_wait":{self._input_wait:.6f}}}'
        with suppress(OSError):
            os.pwrite(note, text.ljust(100).encode(), 0)

    def interruption(self) -> None:
        """The exit 0 that follows is a stop after SIGTERM, which the supervisor may not know of."""
        self._note("interrupted")

    def resume(self, origin: str, step: int, why: str) -> None:
        """Only the first restore counts, so a later one must not replace it before it is read."""
        if self._has_resumed:
            return
        self._has_resumed = True
        fields = {"origin": origin, "step": step, "note": " ".join(why.split())[:_NOTE_CHARACTERS]}
        with suppress(KeyError, OSError):
            path = os.path.join(self._environ[_FOLDER_VARIABLE], "resumed")
            with open(draft := f"{path}.{os.getpid()}.draft", "w") as file:
                json.dump(fields, file)
            os.replace(draft, path)

    def _note(self, name: str) -> int | None:
        if name not in self._notes:
            self._notes[name] = None
            with suppress(KeyError, OSError):
                path = os.path.join(self._environ[_FOLDER_VARIABLE], name)
                self._notes[name] = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        return self._notes[name]
