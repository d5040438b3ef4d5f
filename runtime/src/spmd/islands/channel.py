"""One TCP connection between two holders of the job's key, which carries frames.

A frame is a count, a head in JSON, and a body of raw bytes.
"""

from __future__ import annotations

import hmac
import json
import secrets
import socket
import struct
import time
from contextlib import suppress
from typing import Any, Union

# Later releases must keep the greeting's form, so that they can tell this one of their version.
VERSION = 1
_MAGIC = b"spmd-isl"
_NONCE_BYTES = _PROOF_BYTES = 32
_MOST_GREETING_BYTES = 1024
_GREETING_SECONDS = 10.0
SILENCE_SECONDS = 5

_PREFIX = struct.Struct("!QII")
_JOINED_BYTES = 2**14
_TAG_BYTES = 16
# Frames are at most a few megabytes, so a key seals far less than AES-GCM allows.
_SEALS_PER_KEY = 2**15

Bytes = Union[bytes, bytearray, memoryview]


def cipher() -> Any:
    try:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    except ImportError as error:
        raise ImportError(
            "encryptIslands needs the package cryptography; "
            "install it in the job's image, or on its machines"
        ) from error
    return AESGCM


class _Seal:
    """AES-256-GCM for one direction. The nonce is a count, so a replay or a gap does not open."""

    def __init__(self, secret: bytes) -> None:
        self._secret, self._count = secret, 0
        self._cipher: Any = None
        self._room = memoryview(bytearray())

    def room(self, size: int) -> memoryview:
        """For the sealed form of so many bytes. The next call reuses it."""
        if len(self._room) < size + _TAG_BYTES:
            self._room = memoryview(bytearray(size + _TAG_BYTES))
        return self._room[: size + _TAG_BYTES]

    def close(self, plain: Bytes) -> Bytes:
        nonce = self._next()
        if len(plain) < _JOINED_BYTES or not hasattr(self._cipher, "encrypt_into"):
            return bytes(self._cipher.encrypt(nonce, bytes(plain), None))
        self._cipher.encrypt_into(nonce, plain, None, room := self.room(len(plain)))
        return room

    def open(self, sealed: memoryview, into: memoryview) -> None:
        from cryptography.exceptions import InvalidTag

        nonce = self._next()
        try:
            if hasattr(self._cipher, "decrypt_into"):
                self._cipher.decrypt_into(nonce, sealed, None, into)
            else:
                into[:] = self._cipher.decrypt(nonce, bytes(sealed), None)
        except InvalidTag:
            raise ConnectionError("its bytes were altered on the way") from None

    def _next(self) -> bytes:
        era, number = divmod(self._count, _SEALS_PER_KEY)
        if not number:
            self._cipher = cipher()(hmac.digest(self._secret, era.to_bytes(8, "big"), "sha256"))
        self._count += 1
        return number.to_bytes(12, "big")


class Channel:
    """One thread may send while another receives. Every failure is an OSError."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._outward: _Seal | None = None
        self._inward: _Seal | None = None

    def greet(self, key: bytes, ours: dict[str, Any], *, dials: bool) -> dict[str, Any]:
        """The other side's greeting. The listener sends its own only to a holder of the key."""
        deadline = time.monotonic() + _GREETING_SECONDS

        def take(size: int) -> bytes:
            taken = b""
            while len(taken) < size:
                self._socket.settimeout(max(deadline - time.monotonic(), 0.001))
                if not (more := self._socket.recv(size - len(taken))):
                    raise ConnectionError("it hung up before it had shown the job's key")
                taken += more
            return taken

        def derive(purpose: bytes, of_dialler: bool, text: bytes) -> bytes:
            return hmac.digest(key, purpose + bytes([of_dialler]) + nonces + text, "sha256")

        def say() -> None:
            proof = derive(b"proof", dials, said)
            self._socket.sendall(len(said).to_bytes(2, "big") + said + proof)

        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(_MAGIC + (nonce := secrets.token_bytes(_NONCE_BYTES)))
        if take(len(_MAGIC)) != _MAGIC:
            raise ConnectionError("it is not an island")
        nonces = nonce + take(_NONCE_BYTES) if dials else take(_NONCE_BYTES) + nonce
        said = json.dumps({**ours, "version": VERSION}).encode()
        if dials:
            say()
        if (size := int.from_bytes(take(2), "big")) > _MOST_GREETING_BYTES:
            raise ConnectionError("it is not an island")
        heard = take(size)
        if not hmac.compare_digest(take(_PROOF_BYTES), derive(b"proof", not dials, heard)):
            raise ConnectionError("it does not hold this job's key")
        if not dials:
            say()
        if ours["encrypts"]:
            self._outward = _Seal(derive(b"cipher", dials, said))
            self._inward = _Seal(derive(b"cipher", not dials, heard))
        # Python's own timeout would cut each read of a body into many, and each takes the GIL.
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 1, 0))
        return dict(json.loads(heard))

    def send(self, count: int, head: bytes, *body: Bytes) -> None:
        """The body's pieces arrive as one."""
        if self._outward and len(body) > 1:
            body = (b"".join(body),)
        pieces: list[Bytes] = [_PREFIX.pack(count, len(head), sum(map(len, body))), head, *body]
        joined = b""
        for piece in filter(len, pieces):
            sealed = self._outward.close(piece) if self._outward else piece
            if len(sealed) < _JOINED_BYTES:
                joined += sealed
                continue
            self._socket.sendall(joined, getattr(socket, "MSG_MORE", 0))
            self._socket.sendall(sealed)
            joined = b""
        if joined:
            self._socket.sendall(joined)

    def receive(self) -> tuple[int, bytearray, int]:
        """A frame's count, its head, and the size of the body that `read` must take next."""
        self.read(memoryview(prefix := bytearray(_PREFIX.size)))
        count, head_size, body_size = _PREFIX.unpack(prefix)
        self.read(memoryview(head := bytearray(head_size)))
        return count, head, body_size

    def read(self, into: memoryview) -> None:
        if self._inward and len(into):
            self._fill(sealed := self._inward.room(len(into)))
            self._inward.open(sealed, into)
        else:
            self._fill(into)

    def _fill(self, rest: memoryview) -> None:
        # Timeouts are counted, and no clock is read, so a pause of our own blames nobody.
        silent = 0
        while len(rest):
            try:
                size = self._socket.recv_into(rest, 0, socket.MSG_WAITALL)
            except BlockingIOError:
                if (silent := silent + 1) >= SILENCE_SECONDS:
                    raise TimeoutError(f"it has been silent for {silent} s") from None
                continue
            if not size:
                raise ConnectionError("it closed the connection")
            rest, silent = rest[size:], 0

    def cut(self) -> None:
        """Any thread may call it, to wake those that use the channel."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
