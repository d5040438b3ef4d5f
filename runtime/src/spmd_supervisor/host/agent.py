"""Serves one controller over standard input and output, until it hangs up or falls silent.

Each request has a thread, so a slow one holds up no other.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from typing import NoReturn

from spmd_supervisor.host import frames
from spmd_supervisor.host.folder import Json
from spmd_supervisor.host.requests import Requests

_FIRST_LOOK_SECONDS, _LAST_LOOK_SECONDS = 0.05, 1
_CHUNK = 64 * 1024


class _Agent:
    def __init__(self, root: str) -> None:
        self._requests = Requests(root)
        self._writing, self._looking = threading.Lock(), threading.Lock()
        self._changed = threading.Event()
        self._heard_at = time.monotonic()
        self._told: Json | None = None
        self._told_at = 0.0

    def serve(self) -> NoReturn:
        for work in (self._listen, self._watch):
            threading.Thread(target=work, daemon=True).start()
        # Here and not where it writes, since a dead connection may block that.
        while time.monotonic() < self._heard_at + frames.AGENT_PATIENCE_SECONDS:
            time.sleep(frames.BEAT_SECONDS)
        self._leave()

    def _leave(self) -> NoReturn:
        self._requests.close()
        os._exit(0)

    def _listen(self) -> None:
        while True:
            text_bytes, data_bytes = frames.SIZES.unpack(self._read(frames.SIZES.size))
            request, data = json.loads(self._read(text_bytes)), self._read(data_bytes)
            if request:
                threading.Thread(target=self._answer, args=(request, data), daemon=True).start()

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if not (chunk := sys.stdin.buffer.read(min(count - len(data), _CHUNK))):
                self._leave()
            data += chunk
            self._heard_at = time.monotonic()
        return bytes(data)

    def _answer(self, request: Json, data: bytes) -> None:
        reply, output = {"id": request["id"]}, b""
        try:
            arguments = {**request["args"], "data": data} if data else request["args"]
            result = getattr(self._requests, request["op"])(**arguments)
            reply["result"], output = result if isinstance(result, tuple) else (result, b"")
        except (frames.Refused, OSError) as error:
            reply["error"] = str(error)
        except Exception as error:
            reply["error"] = repr(error)
        if request["op"] in Requests.CHANGING:
            self._tell_how_it_stands()  # So that the controller never acts on what went before.
        self._send(reply, output)

    def _watch(self) -> None:
        """Often after a change, since more tend to follow, and then seldom."""
        pause = _FIRST_LOOK_SECONDS
        while True:
            if self._changed.wait(pause):
                self._changed.clear()
                pause = _FIRST_LOOK_SECONDS
            else:
                self._tell_how_it_stands()
                pause = min(2 * pause, _LAST_LOOK_SECONDS)

    def _tell_how_it_stands(self) -> None:
        with self._looking, contextlib.suppress(OSError):
            sight, now = self._requests.sight(), time.monotonic()
            if sight != self._told:
                self._changed.set()
            if sight != self._told or now > self._told_at + frames.BEAT_SECONDS:
                self._told, self._told_at = sight, now
                self._send({"sight": sight})

    def _send(self, fields: Json, data: bytes = b"") -> None:
        with self._writing, contextlib.suppress(OSError):
            sys.stdout.buffer.write(frames.head(fields, len(data)) + data)
            sys.stdout.buffer.flush()


def serve(root: str) -> NoReturn:
    _Agent(root).serve()
