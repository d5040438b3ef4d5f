"""A value on disk that can be rewritten when the disk is full, and survives a write cut short.

It takes two files, of which the older is overwritten in place. Each has a line with a serial
number, a checksum and JSON, and then room to grow. The caller keeps readers from writers.
"""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from typing import Any


class Slot:
    def __init__(self, path: str) -> None:
        self._files = [f"{path}.0", f"{path}.1"]

    def create(self, value: Any, room: int) -> None:
        for file in self._files:
            with open(file, "wb") as out:
                # Not zeros, which a file system may store as a hole.
                out.write(_line(0, value) + b" " * room)

    def read(self) -> Any:
        """None if there is no whole value."""
        return self._newest()[1]

    def write(self, value: Any) -> None:
        serial = self._newest()[0] + 1
        with open(self._files[serial % 2], "r+b") as out:
            out.write(_line(serial, value))

    def remove(self) -> None:
        for file in self._files:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file)

    def _newest(self) -> tuple[int, Any]:
        found = [(-1, b"null")]
        for file in self._files:
            with contextlib.suppress(FileNotFoundError, ValueError), open(file, "rb") as source:
                checksum, _, rest = source.readline().rstrip(b"\n").partition(b" ")
                if int(checksum) == zlib.crc32(rest):
                    serial, _, text = rest.partition(b" ")
                    found.append((int(serial), text))
        newest, text = max(found)
        return newest, json.loads(text)


def _line(serial: int, value: Any) -> bytes:
    rest = f"{serial} {json.dumps(value, separators=(',', ':'))}".encode()
    return b"%d %s\n" % (zlib.crc32(rest), rest)
