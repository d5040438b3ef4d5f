"""Passes the command's output through, and keeps the end of it. It adds only the ends of lines.

Threads do the copying, so a log reader that stops reading holds up the command, as it would with no
supervisor, and never the supervisor's control. The pipes outlast every attempt and are never read
to their end, since a process that cannot be killed may hold them open.

Unbuffered Python writes each argument of `print` apart. So where a host has several processes, each
has its own pipes, and the start of a line waits for its end.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import threading
import time
from collections.abc import Iterator

from spmd_supervisor.command.redraws import Redraws
from spmd_supervisor.protocol.wording import last_lines

_CHUNK = 64 * 1024
_TAIL = 16 * 1024
# Under a flood, older output is passed on without being searched for the step.
_UNSEEN = 256 * 1024
_UNFINISHED_SECONDS = 2
_POLL_SECONDS = 0.01
_PAUSE_SECONDS, _OVERDUE_SECONDS = 0.002, 0.5


class Output:
    def __init__(self, processes: int, *, to_container_log: bool) -> None:
        self._lock = threading.Lock()
        self._tail = bytearray()
        self._unseen = bytearray()
        self._unfinished: dict[int, bytes] = {}
        self._sources: list[int] = []
        self._busy: set[int] = set()
        self._writing = {1: threading.Lock(), 2: threading.Lock()}
        self._redraws = {1: Redraws(), 2: Redraws()} if to_container_log else {}
        self._whole_lines = processes > 1
        self._draining = False
        # Each process's standard output and error.
        self.streams = [
            (self._pipe_to(1, record=True), self._pipe_to(2, record=True)) for _ in range(processes)
        ]
        self._own = {to: self._pipe_to(to, record=False) for to in {2, *self._redraws}}
        for sink in self._own.values():
            os.set_blocking(sink, False)

    def remark(self, text: str) -> None:
        """A line of the supervisor's own. It is dropped if nobody is reading."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._own[2], f"spmdjob: {text}\n".encode(errors="replace"))

    def end_lines(self) -> None:
        """In a container's log, the next attempt's output would join a line that was left open."""
        for destination, redraws in self._redraws.items():
            if redraws.is_mid_line:
                with contextlib.suppress(BlockingIOError):
                    os.write(self._own[destination], b"\n")

    def forget(self) -> None:
        with self._lock:
            self._tail.clear()
            self._unfinished.clear()
            self._unseen.clear()

    def take_unseen(self) -> bytes:
        """Whole lines, which a carriage return also ends. Output that ended none is a blank one."""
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
        self._draining = True
        try:
            while time.monotonic() < deadline:
                if not select.select(self._sources, [], [], 0)[0] and not self._busy:
                    return True
                await asyncio.sleep(_POLL_SECONDS)
            return False
        finally:
            self._draining = False

    def _pipe_to(self, destination: int, *, record: bool) -> int:
        source, sink = os.pipe()
        self._sources.append(source)
        threading.Thread(target=self._copy, args=(source, destination, record), daemon=True).start()
        return sink

    def _copy(self, source: int, destination: int, record: bool) -> None:
        while True:
            self._await_output(source, destination)
            # Busy from before the read, so that `drain` never misses a chunk in hand.
            self._busy.add(source)
            for chunk in self._lines(source) if self._whole_lines else [os.read(source, _CHUNK)]:
                if record:
                    self._record(source, chunk)
                self._write(destination, chunk)
            self._busy.discard(source)

    def _await_output(self, source: int, destination: int) -> None:
        redraws = self._redraws.get(destination)
        while redraws and (due := redraws.break_at()) is not None:
            # One drawing may come in pieces, so wait for a pause, unless there never is one.
            wait = due - time.monotonic()
            readable = select.select([source], [], [], max(wait, _PAUSE_SECONDS))[0]
            if readable and wait > -_OVERDUE_SECONDS:
                return
            with self._writing[destination]:
                _write_all(destination, redraws.breaking(time.monotonic()))
        select.select([source], [], [])

    def _lines(self, source: int) -> Iterator[bytes]:
        """Runs of whole lines, until none is left half read. One that is slow or huge is cut."""
        held, since = b"", time.monotonic()
        while len(held) < _CHUNK:
            if select.select([source], [], [], _POLL_SECONDS)[0]:
                held += os.read(source, _CHUNK)
            elif self._draining:
                break
            if end := max(held.rfind(b"\n"), held.rfind(b"\r")) + 1:
                yield held[:end]
                held, since = held[end:], time.monotonic()
            if not held:
                return
            if time.monotonic() > since + _UNFINISHED_SECONDS:
                break
        yield held

    def _write(self, destination: int, chunk: bytes) -> None:
        with self._writing[destination]:
            if redraws := self._redraws.get(destination):
                chunk = redraws.passing(chunk, time.monotonic())
                if self._whole_lines:  # So it ends a drawing, and `_lines` may not return for long.
                    chunk += redraws.breaking(time.monotonic())
            _write_all(destination, chunk)

    def _record(self, source: int, chunk: bytes) -> None:
        with self._lock:
            self._tail += chunk
            del self._tail[:-_TAIL]
            # A line comes in pieces, and the other stream's must not land between them.
            text = self._unfinished.get(source, b"") + chunk.replace(b"\r", b"\n")
            lines, _, unfinished = text.rpartition(b"\n")
            self._unfinished[source] = unfinished[:_CHUNK]
            self._unseen += lines + b"\n"
            del self._unseen[:-_UNSEEN]


def _write_all(destination: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # A closed log must not stop the training.
        while data:
            data = data[os.write(destination, data) :]
