"""Takes orders from whoever proves to know the job's secret, and sends reports to nobody else."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Callable, Iterator

from spmd_supervisor.protocol import wire

_HANDSHAKE_SECONDS = 10
_HANDSHAKE_BYTES = 1024
# More than these and the oldest is dropped, so dead or idle connections cannot shut a new one out.
_MAX_STRANGERS = 32
_MAX_OPERATORS = 4


class Server:
    def __init__(
        self,
        credentials: wire.Credentials,
        obey: Callable[[wire.Order], None],
        report: Callable[[], wire.Report],
    ) -> None:
        self._credentials, self._obey, self._report = credentials, obey, report
        self._strangers: list[asyncio.StreamWriter] = []
        self._operators: list[asyncio.StreamWriter] = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, listener: socket.socket) -> None:
        self._server = await asyncio.start_server(
            self._accept, sock=listener, limit=wire.MAX_ORDER_BYTES
        )

    @property
    def is_attended(self) -> bool:
        return bool(self._operators)

    def announce(self) -> None:
        for writer in self._operators:
            self._send_report(writer)

    def _send_report(self, writer: asyncio.StreamWriter) -> None:
        if writer.transport.get_write_buffer_size() > wire.MAX_REPORT_BYTES:
            writer.transport.abort()
        elif not writer.is_closing():
            writer.write(wire.encode(self._report()))

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A task of asyncio's own making prints a traceback if it is cancelled, as at our exit.
        task = asyncio.create_task(self._serve(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends = (OSError, ValueError, asyncio.TimeoutError)
        with contextlib.suppress(*ends), contextlib.closing(writer):
            with _listed(self._strangers, _MAX_STRANGERS, writer):
                answer = await asyncio.wait_for(self._greet(reader, writer), _HANDSHAKE_SECONDS)
            with _listed(self._operators, _MAX_OPERATORS, writer):
                reporting = asyncio.create_task(self._keep_reporting(writer, answer.report_seconds))
                try:
                    while True:
                        self._obey(wire.decode(wire.Order, await reader.readline()))
                finally:
                    reporting.cancel()

    async def _greet(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> wire.Answer:
        nonce = secrets.token_hex(16)
        writer.write(wire.encode(wire.Challenge([wire.VERSION], nonce)))
        # Not readline, which would let a stranger fill the buffer that orders need.
        line = b""
        while not line.endswith(b"\n"):
            more = await reader.read(_HANDSHAKE_BYTES - len(line))
            if not more:
                raise wire.WireError("no answer")
            line += more
        answer = wire.decode(wire.Answer, line)
        self._credentials.verify(answer, nonce)
        writer.write(wire.encode(wire.Welcome(self._credentials.prove(wire.Welcome, answer.nonce))))
        return answer

    async def _keep_reporting(self, writer: asyncio.StreamWriter, seconds: float) -> None:
        while True:
            self._send_report(writer)
            await asyncio.sleep(seconds)


@contextlib.contextmanager
def _listed(
    writers: list[asyncio.StreamWriter], limit: int, writer: asyncio.StreamWriter
) -> Iterator[None]:
    writers.append(writer)
    for oldest in writers[:-limit]:
        oldest.transport.abort()
    try:
        yield
    finally:
        writers.remove(writer)
