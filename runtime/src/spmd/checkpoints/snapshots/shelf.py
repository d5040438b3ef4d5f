"""The memory that the supervisor lends, as buffers that say whether they are whole.

A buffer's label is erased before its body changes and written after, so a kill at any moment
leaves a whole snapshot or none. A file never shrinks, so no mapping of it can cause a bus error.
"""

from __future__ import annotations

import fcntl
import json
import mmap
import os
import struct
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from spmd.checkpoints.snapshots.image import Unusable

_MEMORY_VARIABLE = "SPMD_SNAPSHOT_MEMORY"
_FILE = "/memfd:spmd-snapshots"
_BUFFERS = 4
# A label's length and checksum. The checksum begins at the number of this layout.
_SEAL, _LAYOUT = struct.Struct("<II"), 1
LABEL_BYTES = 2**16
_MAP_POPULATE = getattr(mmap, "MAP_POPULATE", 0x8000)  # Python 3.9 has no name for it.
# The owners in the label of a buffer whose state was not finite. It only tells a restart so.
NOBODY = "0x0"


class Label(NamedTuple):
    job: str
    folder: str
    processes: int
    step: int
    # A bit for each process whose shards these are, in hexadecimal.
    owners: str
    size: int


def label_from(fields: Any) -> Label:
    if list(map(type, fields)) != [str, str, int, int, str, int] or fields[-1] < 0:
        raise ValueError("a snapshot's label is garbled")
    return Label(*fields)


class Buffer:
    def __init__(self, file: int) -> None:
        self.file = file
        self._map: mmap.mmap | None = None

    @property
    def label(self) -> Label | None:
        """None unless it holds a whole snapshot."""
        with suppress(struct.error, ValueError):
            length, checksum = _SEAL.unpack(os.pread(self.file, _SEAL.size, 0))
            text = os.pread(self.file, min(length, LABEL_BYTES), _SEAL.size)
            if zlib.crc32(text, _LAYOUT) == checksum:
                return label_from(json.loads(text))
        return None

    @property
    def capacity(self) -> int:
        """The bytes of a body that are paid for already."""
        return max(0, os.fstat(self.file).st_blocks * 512 - LABEL_BYTES)

    def holds(self, step: int | None) -> bool:
        return (label := self.label) is not None and label.step == step

    def reserve(self, size: int) -> None:
        """Takes the pages now, so that a later copy neither waits nor fails for want of one."""
        os.posix_fallocate(self.file, 0, LABEL_BYTES + size)
        self.body(size)

    def body(self, size: int) -> memoryview:
        end = LABEL_BYTES + size
        if self._map is None or len(self._map) < end:
            self._map = mmap.mmap(self.file, end, mmap.MAP_SHARED | _MAP_POPULATE)
        return memoryview(self._map)[LABEL_BYTES:end]

    def seal(self, label: Label) -> None:
        text = json.dumps(label).encode()
        os.pwrite(self.file, _SEAL.pack(len(text), zlib.crc32(text, _LAYOUT)) + text, 0)

    def erase(self) -> None:
        if self.label is not None:
            os.pwrite(self.file, bytes(_SEAL.size), 0)

    def free(self) -> None:
        self.erase()
        self._map = None
        if os.fstat(self.file).st_blocks:
            with mmap.mmap(self.file, 0) as whole:
                whole.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        self._map = None
        fcntl.flock(self.file, fcntl.LOCK_UN)  # A fork or a mapping may outlive our descriptor.
        file, self.file = self.file, -1  # A thread that is late must not write to another file.
        os.close(file)


def spare(pair: list[Buffer], keep: int | None) -> Buffer:
    """One that may be overwritten while the step `keep` must stay."""
    for buffer in pair:
        if not buffer.holds(keep):
            return buffer
    raise Unusable(f"both buffers hold step {keep}")


class Shelf:
    """One Checkpointer's buffers: two for this process's shards, and two for another's."""

    def __init__(self, environ: Mapping[str, str], folder: str) -> None:
        """Raises Unusable or OSError if there is no memory to be had."""
        if not environ.get(_MEMORY_VARIABLE):
            raise Unusable(
                "no supervisor lends it memory; run the job with this release of spmdjob, on Linux"
            )
        self.job, self.folder = environ.get("SPMD_JOB_ID", ""), folder
        place, key, *numbers = environ[_MEMORY_VARIABLE].split()
        with open(_open(f"{place}/{key}"), "rb") as file:
            self.key = file.read()
        with ExitStack() as opened:
            buffers = []
            for number in numbers:
                buffers.append(Buffer(_open(f"{place}/{number}")))
                opened.callback(buffers[-1].close)
            shelves = [buffers[at : at + _BUFFERS] for at in range(0, len(buffers), _BUFFERS)]
            if not (free := [shelf for shelf in shelves if _lock(shelf[0])]):
                raise Unusable(f"{len(shelves)} other Checkpointers use its memory; close one")
            # Why the snapshots that were found, if any, are not this Checkpointer's.
            self.strangers = next(filter(None, map(self._strangeness, free)), "")
            chosen = min(free, key=self._preference)
            opened.pop_all()
        for buffer in buffers:
            if buffer not in chosen:
                buffer.close()
        self.buffers, self.own, self.copies = chosen, chosen[:2], chosen[2:]
        if self._strangeness(chosen):
            self.free()

    def keep_only(self, step: int | None) -> None:
        for buffer in self.buffers:
            if not buffer.holds(step):
                buffer.erase()

    def free(self) -> None:
        for buffer in self.buffers:
            buffer.free()

    def close(self) -> None:
        for buffer in self.buffers:
            buffer.close()

    def _strangeness(self, shelf: list[Buffer]) -> str:
        for label in filter(None, (buffer.label for buffer in shelf)):
            if label.job != self.job:
                return "the snapshots in memory are of another job"
            if label.folder != self.folder:
                return f"the snapshots in memory are of another folder, {label.folder}"
        return ""

    def _preference(self, shelf: list[Buffer]) -> tuple[bool, bool]:
        """Our own snapshots, then none, and last those that another Checkpointer may come for."""
        return bool(self._strangeness(shelf)), not any(buffer.label for buffer in shelf)


def _open(path: str) -> int:
    if not os.readlink(path).startswith(_FILE):
        raise Unusable(f"{path} is not a supervisor's memory; leave {_MEMORY_VARIABLE} alone")
    return os.open(path, os.O_RDWR)


def _lock(buffer: Buffer) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(buffer.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
