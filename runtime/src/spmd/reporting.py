"""What the runtime tells spmdjob's supervisor, through files. With no supervisor it does nothing.

An image's `spmd` and the supervisor may be of different releases, so the files' names and forms,
which `spmd_supervisor.notes` reads, are a stored format.
"""

from __future__ import annotations

import functools
import os
from contextlib import suppress

_FOLDER_VARIABLE = "SPMD_NOTES_DIR"


@functools.cache
def _open_note(name: str) -> int | None:
    with suppress(KeyError, OSError):
        path = os.path.join(os.environ[_FOLDER_VARIABLE], name)
        return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    return None


class _Progress:
    def __init__(self) -> None:
        self._step = self._count = 0
        self._input_wait = 0.0

    def report(self, step: int | None, waited_seconds: float) -> None:
        """A batch has been handed to the loop. It has no step if it is an evaluation's.

        One write in place, and nobody is woken, so this is cheap enough for every step.
        """
        if (note := _open_note("progress")) is None:
            return
        # The highest, because an evaluation after the training counts from 0 again.
        self._step = max(self._step, step or 0)
        self._count += 1
        self._input_wait += waited_seconds
        text = f'{{"step":{self._step},"count":{self._count},"input_wait":{self._input_wait:.6f}}}'
        with suppress(OSError):
            os.pwrite(note, text.ljust(100).encode(), 0)


progress = _Progress()


def report_interruption() -> None:
    """The exit 0 that follows is a stop after SIGTERM, which the supervisor may not have sent."""
    _open_note("interrupted")
