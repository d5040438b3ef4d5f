"""Snapshots on their way from host to host: short messages in JSON, and raw bytes.

Each side first proves that it knows the job's key. A proof is good for one listener's address, one
attempt and one folder.
"""

from __future__ import annotations

import hmac
import json
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from spmd.checkpoints.snapshots.image import Unusable
from spmd.checkpoints.snapshots.shelf import LABEL_BYTES, Buffer, Label, Shelf, label_from, spare
from spmd.threads import join, started
from spmd_supervisor.joining import addresses

# A host's name or number, and a port.
Address = Sequence[Any]

FAILURES = (OSError, ValueError, Unusable)
_SILENCE_SECONDS = 30.0
_NONCE_BYTES, _PROOF_BYTES = 16, 32
_CHUNK_BYTES = 2**24
_MOST_CONNECTIONS = 64


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_SILENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection

    def greet(self, key: bytes, listener: Address, *, listens: bool) -> None:
        def proof(of_listener: bool, nonces: bytes) -> bytes:
            return hmac.digest(key, json.dumps([of_listener, listener]).encode() + nonces, "sha256")

        self._socket.sendall(ours := secrets.token_bytes(_NONCE_BYTES))
        theirs = self._take(_NONCE_BYTES)
        if not listens:
            self._socket.sendall(proof(False, theirs + ours))
        if not hmac.compare_digest(self._take(_PROOF_BYTES), proof(not listens, ours + theirs)):
            raise Unusable("the other side does not know this job's key")
        if listens:
            self._socket.sendall(proof(True, theirs + ours))

    def push(self, buffer: Buffer, keep: int | None) -> None:
        """Returns once the other side has a whole copy, beside that of the step `keep`."""
        self._say(["put", keep])
        self._send(buffer)
        self._hear()

    def pull(self, number: int, place: Callable[[Label], Buffer]) -> Buffer:
        self._say(["get", number])
        return self._receive(place)

    def answer(self, shelf: Shelf) -> None:
        """Waits for one request, however long that takes."""
        self._socket.settimeout(None)
        verb, number = self._hear()
        self._socket.settimeout(_SILENCE_SECONDS)
        if verb == "get":
            self._send(shelf.buffers[number])
        else:
            self._receive(lambda label: spare(shelf.copies, number))
            self._say("whole")

    def interrupt(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()  # A forked worker may hold the socket too.
        self._socket.close()

    def _send(self, buffer: Buffer) -> None:
        if (label := buffer.label) is None:
            raise Unusable("the snapshot is gone")
        self._say(label)
        body = buffer.body(label.size)
        for start in range(0, label.size, _CHUNK_BYTES):  # The timeout is for a whole call.
            self._socket.sendall(body[start : start + _CHUNK_BYTES])

    def _receive(self, place: Callable[[Label], Buffer]) -> Buffer:
        buffer = place(label := label_from(self._hear()))
        if label.size > buffer.capacity:
            raise Unusable(f"a snapshot of {label.size:,} bytes has no room")
        buffer.erase()
        self._fill(buffer.body(label.size))
        buffer.seal(label)
        return buffer

    def _say(self, message: Any) -> None:
        text = json.dumps(message).encode()
        self._socket.sendall(len(text).to_bytes(4, "little") + text)

    def _hear(self) -> Any:
        return json.loads(self._take(min(int.from_bytes(self._take(4), "little"), LABEL_BYTES)))

    def _take(self, size: int) -> bytes:
        self._fill(memoryview(data := bytearray(size)))
        return bytes(data)

    def _fill(self, place: memoryview) -> None:
        while place:
            if not (count := self._socket.recv_into(place)):
                raise ConnectionError("the other side hung up")
            place = place[count:]


class Port:
    """Where other hosts reach a shelf, and where this one reaches theirs from."""

    def __init__(self, shelf: Shelf, coordinator: str, attempt: str, stated: str = "") -> None:
        """`stated` is where other hosts reach this one, if the launcher has said so."""
        self._shelf = shelf
        self._key = hmac.digest(shelf.key, json.dumps([attempt, shelf.folder]).encode(), "sha256")
        self._listener = addresses.listen([stated], 0) if stated else _listen_towards(coordinator)
        bound, port = self._listener.getsockname()[:2]
        self.address: Address = (stated or bound, port)
        self._serving: dict[Link, threading.Thread] = {}
        self._accepting = started("spmd-snapshot-port", self._accept)

    def dial(self, address: Address) -> Link:
        link = Link(socket.create_connection((address[0], address[1]), _SILENCE_SECONDS))
        try:
            link.greet(self._key, address, listens=False)
        except BaseException:
            link.close()
            raise
        return link

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        join(self._accepting)
        self._listener.close()
        for link, thread in self._serving.items():
            link.interrupt()
            join(thread)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                link = Link(self._listener.accept()[0])
                self._serving = {k: t for k, t in self._serving.items() if t.is_alive()}
                if len(self._serving) < _MOST_CONNECTIONS:
                    self._serving[link] = started("spmd-snapshot-link", partial(self._serve, link))
                else:
                    link.close()

    def _serve(self, link: Link) -> None:
        with suppress(Exception):  # The side that asked says what has failed.
            link.greet(self._key, self.address, listens=True)
            while True:
                link.answer(self._shelf)
        link.close()


def _listen_towards(coordinator: str) -> socket.socket:
    """Only on the interface that leads to the coordinator. In local mode that is loopback."""
    host, _, port = coordinator.rpartition(":")
    answers = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = answers[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # This sends nothing.
        return socket.create_server((probe.getsockname()[0], 0), family=family)
