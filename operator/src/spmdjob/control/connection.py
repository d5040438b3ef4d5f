"""Lines to and from one supervisor. asyncio's streams would wake a task and set a timer for each.

Whatever a host sends, it costs a bounded amount of memory and time, and affects only its own link.
"""

import asyncio
from collections.abc import Callable
from typing import cast

from spmd_supervisor.protocol import wire

# Reports beyond this rate stay in the host's own socket buffer. A stop brings a few at once.
_REPORT_GAP_SECONDS = 0.02
_BYTES_PER_SECOND = 1024 * 1024
_BURST_SECONDS = 0.1


class Connection(asyncio.BufferedProtocol):
    # Shared, since it is emptied as soon as it is filled.
    _scratch = memoryview(bytearray(64 * 1024))

    def __init__(self, patience: float) -> None:
        """It ends when no whole line has come for `patience` seconds."""
        self._loop, self._patience = asyncio.get_running_loop(), patience
        self._unread = b""
        self._heard_at = self._paid_until = self._loop.time()
        self._hear: Callable[[bytes], None] | None = None
        self._error: Exception | None = None
        self._woken: asyncio.Future[None] | None = None

    async def read(self) -> bytes:
        while b"\n" not in self._unread:
            await self._wait()
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    async def follow(self, hear: Callable[[bytes], None]) -> None:
        """Pass lines on as they come, until the connection ends, which raises."""
        self._hear = hear
        self._pass_on(hear)
        while True:
            await self._wait()

    def write(self, line: bytes) -> None:
        if self._transport.get_write_buffer_size() > wire.MAX_ORDER_BYTES:
            self._transport.abort()
        elif not self._transport.is_closing():
            self._transport.write(line)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._check_for_silence()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._end(exc or wire.WireError("the connection was closed"))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        now, new = self._loop.time(), bytes(self._scratch[:nbytes])
        self._unread += new
        if b"\n" in new:
            self._heard_at = now
        if self._hear is None:
            self._wake()
        else:
            self._pass_on(self._hear)
        if len(self._unread) > wire.MAX_REPORT_BYTES:
            self._end(wire.WireError("a line is too long"))
        cost = max(_REPORT_GAP_SECONDS, nbytes / _BYTES_PER_SECOND)
        self._paid_until = max(self._paid_until, now) + cost
        if self._paid_until > now + _BURST_SECONDS:
            self._transport.pause_reading()
            self._loop.call_at(self._paid_until - _BURST_SECONDS, self._transport.resume_reading)

    def _pass_on(self, hear: Callable[[bytes], None]) -> None:
        """Only the newest line, since each is the sender's whole state."""
        lines, newline, self._unread = self._unread.rpartition(b"\n")
        try:
            if newline:
                hear(lines.rpartition(b"\n")[2])
        except wire.WireError as error:
            self._end(error)

    def _check_for_silence(self) -> None:
        deadline = self._heard_at + self._patience
        if deadline > self._loop.time():
            self._timer = self._loop.call_at(deadline, self._check_for_silence)
        else:
            self._end(TimeoutError())

    def _end(self, error: Exception) -> None:
        self._error = self._error or error
        self._transport.abort()
        self._wake()

    def _wake(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    async def _wait(self) -> None:
        if self._error is not None:
            raise self._error
        self._woken = self._loop.create_future()
        await self._woken
