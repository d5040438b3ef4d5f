"""A host's output on its disk, a line to a line: the time, the attempt and the text.

It is in files that are each named for the position of their first byte, and the oldest make room.
A disk that is full loses lines, and never holds up the command.
"""

from __future__ import annotations

import contextlib
import glob
import os
import time

from spmd_supervisor.command import redraws
from spmd_supervisor.protocol.wording import attempt_mark

_FILE_BYTES, _KEPT_BYTES = 8 * 2**20, 24 * 2**20
_LONGEST_LINE = 64 * 1024
# More than any line.
_READ_BYTES = 256 * 1024
_BROKEN_OFF = redraws.BREAK.rstrip(b"\n")


class Writer:
    def __init__(self, prefix: str, attempt: int) -> None:
        self._prefix, self._attempt = prefix, attempt
        self._unfinished: dict[int, bytes] = {}
        self._file: int | None = None
        self._size = self._lost = 0

    def write(self, stream: int, chunk: bytes) -> None:
        """`chunk` has at most 64 KiB. An empty one is the stream's end."""
        *lines, rest = (self._unfinished.get(stream, b"") + chunk).split(b"\n")
        if rest and (not chunk or len(rest) > _LONGEST_LINE):
            lines, rest = [*lines, rest], b""
        self._unfinished[stream] = rest
        if not lines:
            return
        notice = [b"spmdjob: the disk was full, and %d lines were lost" % self._lost]
        now, stamped = time.time(), []
        for line in notice * bool(self._lost) + lines:
            if line.endswith(b" starts"):
                self._attempt = attempt_mark(line.decode(errors="replace")) or self._attempt
            stamped.append(b"%.6f %d %s\n" % (now, self._attempt, line))
        self._lost = 0 if self._append(b"".join(stamped)) else self._lost + len(lines)

    def _append(self, data: bytes) -> bool:
        with contextlib.suppress(OSError):
            if self._file is None or self._size > _FILE_BYTES:
                self._begin_a_file()
            assert self._file is not None
            if os.pwrite(self._file, data, self._size) == len(data):
                self._size += len(data)
                return True
            self._size = os.fstat(self._file).st_size + _FILE_BYTES  # It may end in half a line.
        return False

    def _begin_a_file(self) -> None:
        files = _files(self._prefix)
        end = files[-1][0] + os.path.getsize(files[-1][1]) if files else 0
        for (_, path), (following, _) in zip(files, files[1:]):
            if following <= end - _KEPT_BYTES:
                os.unlink(path)
        file = os.open(f"{self._prefix}{end}", os.O_WRONLY | os.O_CREAT, 0o600)
        if self._file is not None:
            os.close(self._file)
        self._file, self._size = file, 0


def read(prefix: str, position: int, attempt: int | None) -> tuple[int, bytes]:
    """Whole lines from `position`, and where to go on from. That is the same if there are none."""
    files = _files(prefix)
    for (start, path), (following, _) in zip(files, [*files[1:], (None, "")]):
        if following is None or position < following:
            skipped, position = files[0][0] - position, max(position, start)
            data = _content(path, position - start, _READ_BYTES)
            if whole := data[: data.rfind(b"\n") + 1]:
                lines = (line + b"\n" for line in whole.split(b"\n") if _is_of(line, attempt))
                stamp = b" ".join(whole.split(b" ", 2)[:2])
                notice = b"%s spmdjob: %d bytes of output were dropped for room\n" % (
                    stamp,
                    skipped,
                )
                return position + len(whole), notice * (skipped > 0) + b"".join(lines)
    return position, b""


def start_of_tail(prefix: str, count: int, attempt: int | None) -> int:
    """Where the last `count` lines begin. The old states of a progress bar do not count."""
    for start, path in reversed(_files(prefix)):
        *lines, _ = _content(path, 0, -1).split(b"\n")
        position = start + sum(map(len, lines)) + len(lines)
        for line in reversed(lines):
            if count == 0:
                return position
            position -= len(line) + 1
            count -= _is_of(line, attempt) and not line.endswith(_BROKEN_OFF)
    return 0


def end(prefix: str) -> int:
    return max((start + os.path.getsize(path) for start, path in _files(prefix)[-1:]), default=0)


def _is_of(line: bytes, attempt: int | None) -> bool:
    return bool(line) and (attempt is None or line.split(b" ", 2)[1:2] == [b"%d" % attempt])


def _files(prefix: str) -> list[tuple[int, str]]:
    starts = ((path[len(prefix) :], path) for path in glob.glob(glob.escape(prefix) + "*"))
    return sorted((int(start), path) for start, path in starts if start.isdecimal())


def _content(path: str, offset: int, most: int) -> bytes:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(offset)
        return file.read(most)
    return b""
