"""Passes the command's output through unchanged, and keeps the end of it.

Threads do the copying, so a log reader that stops reading holds up the command, as it would with no
supervisor, and never the supervisor's control. The pipes outlast every attempt and are never read
to their end, since a process that cannot be killed may hold them open.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import threading
import time

_CHUNK = 64 * 1024
_TAIL = 16 * 1024
# Under a flood, older output is passed on without being searched for the step.
_UNSEEN = 256 * 1024


class Output:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tail = bytearray()
        self._unseen = bytearray()
        self._sources: list[int] = []
        self._busy: set[int] = set()
        self.stdout = self._pipe_to(1, record=True)
        self.stderr = self._pipe_to(2, record=True)
        self._remarks = self._pipe_to(2, record=False)
        os.set_blocking(self._remarks, False)

    def remark(self, text: str) -> None:
        """A line of the supervisor's own. It is dropped if nobody is reading."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._remarks, f"spmdjob: {text}\n".encode(errors="replace"))

    def forget(self) -> None:
        with self._lock:
            self._tail.clear()
            self._unseen.clear()

    def take_unseen(self) -> bytes:
        with self._lock:
            unseen = bytes(self._unseen)
            self._unseen.clear()
        return unseen

    def tail(self, limit: int) -> str:
        """The last lines, as a terminal would leave them after a progress bar's redrawing."""
        with self._lock:
            text = self._tail.decode(errors="replace")
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
        return last_lines("\n".join(lines), limit)

    async def drain(self, seconds: float) -> bool:
        """Whether, within this time, all that has been written has been passed on."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if not select.select(self._sources, [], [], 0)[0] and not self._busy:
                return True
            await asyncio.sleep(0.01)
        return False

    def _pipe_to(self, destination: int, *, record: bool) -> int:
        source, sink = os.pipe()
        self._sources.append(source)
        threading.Thread(target=self._copy, args=(source, destination, record), daemon=True).start()
        return sink

    def _copy(self, source: int, destination: int, record: bool) -> None:
        while True:
            # Busy from before the read, so that `drain` never misses a chunk in hand.
            select.select([source], [], [])
            self._busy.add(source)
            chunk = os.read(source, _CHUNK)
            if record:
                with self._lock:
                    for buffer, limit in ((self._tail, _TAIL), (self._unseen, _UNSEEN)):
                        buffer += chunk
                        del buffer[:-limit]
            with contextlib.suppress(OSError):  # A closed log must not stop the training.
                while chunk:
                    chunk = chunk[os.write(destination, chunk) :]
            self._busy.discard(source)


def last_lines(text: str, limit: int) -> str:
    """At most `limit` characters from the end, starting at a line's start where there is one."""
    text = text.rstrip()
    if len(text) <= limit:
        return text
    return text[-limit:].partition("\n")[2] or text[-limit:]
