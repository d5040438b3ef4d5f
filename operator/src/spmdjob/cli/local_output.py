"""Merges local hosts' output a line at a time, each under its host's name, with the command's own.

Threads do all the writing, so a pager that has stopped reading holds up output and nothing else.
"""

import contextlib
import os
import re
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from rich.text import Text

from spmdjob.api.shape import HostId, Shape
from spmdjob.cli import console
from spmdjob.cli.views.words import host_colour

_STDOUT, _STDERR = 1, 2
_CHUNK = 64 * 1024
# A line is broken off when it is this long, or has gone this long without its end.
_LONGEST_LINE = 64 * 1024
_UNFINISHED_SECONDS = 1
# Gloo, which stands in for the TPU's links here, announces every connection, and cannot be told not
# to. Its threads write at once, so the pieces of its lines come in any order.
_GLOO_PIECE = re.compile(
    rb"\[Gloo\] Rank | is connected to | peer ranks\. "
    rb"|Expected number of connected peer ranks is : "
)


class LocalOutput:
    def __init__(
        self, job_name: str, shape: Shape, *, keep_stdout_clear: bool, shown: bool
    ) -> None:
        self._job_name, self._shape, self._shown = job_name, shape, shown
        self._stdout = _STDERR if keep_stdout_clear else _STDOUT
        self._lock = threading.Lock()
        self._readers: list[threading.Thread] = []
        self._speaker = ThreadPoolExecutor(1)
        self._finished = threading.Event()

    def say(self, text: Text) -> None:
        self._speaker.submit(self._write, _STDERR, _styled(text, _STDERR))

    def finish(self) -> None:
        """Write out what the hosts have left."""
        self._finished.set()
        for reader in self._readers:
            reader.join()
        self._speaker.shutdown()

    def read(self, host: HostId, stream: IO[bytes], is_stderr: bool) -> None:
        destination = _STDERR if is_stderr else self._stdout
        name = host.name(self._job_name).ljust(len(self._shape.last_host.name(self._job_name)))
        colour = host_colour(self._shape, host)
        prefix = _styled(Text.assemble((f"{name} |", colour), " "), destination)
        reader = threading.Thread(
            target=self._copy, args=(stream, destination, prefix), daemon=True
        )
        self._readers = [*filter(threading.Thread.is_alive, self._readers), reader]
        reader.start()

    def _copy(self, stream: IO[bytes], destination: int, prefix: bytes) -> None:
        unfinished, redraw_at, chatter = b"", 0.0, _GlooChatter()
        with stream:
            while True:
                readable = select.select([stream], [], [], _UNFINISHED_SECONDS)[0]
                chunk = os.read(stream.fileno(), _CHUNK) if readable else b""
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                # A progress bar redraws one line and never pauses.
                redrawn = b"\r" in unfinished[:-1] and time.monotonic() > redraw_at
                if unfinished and (not chunk or redrawn or len(unfinished) > _LONGEST_LINE):
                    lines, unfinished = [*lines, unfinished], b""
                    redraw_at = time.monotonic() + _UNFINISHED_SECONDS
                drawn = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines)
                shown = (prefix + line + b"\n" for line in drawn if not chatter.includes(line))
                self._write(destination, b"".join(shown) if self._shown else b"")
                if not chunk and (readable or self._finished.is_set()):
                    return

    def _write(self, destination: int, data: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):
            while data:
                data = data[os.write(destination, data) :]


class _GlooChatter:
    """Tells Gloo's lines from the script's, in one stream."""

    def __init__(self) -> None:
        # Announcements whose line has not ended. Only their last number may be left to come.
        self._begun = 0

    def includes(self, line: bytes) -> bool:
        rest, pieces = _GLOO_PIECE.subn(b"", line)
        is_gloos = bool(pieces or self._begun) and (rest + b"0").isdigit()
        self._begun = max(self._begun + line.count(b"[Gloo]") - 1, 0) if is_gloos else 0
        return is_gloos


def _styled(text: Text, destination: int) -> bytes:
    to = console.err if destination == _STDERR else console.out
    return console.styled(text, to).encode(errors="replace")
