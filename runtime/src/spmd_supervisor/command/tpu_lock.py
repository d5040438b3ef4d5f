"""libtpu's lock file. A killed process leaves it behind, and libtpu then refuses to start."""

from __future__ import annotations

import contextlib
import os

PATH = "/tmp/libtpu_lockfile"


def is_anothers() -> bool:
    return os.path.exists(PATH) and not os.access(PATH, os.W_OK)


def holders() -> set[int]:
    """The processes, of any user, that have it locked."""
    with contextlib.suppress(OSError), open("/proc/locks", encoding="ascii") as table:
        found = os.stat(PATH)
        file = f"{os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}:{found.st_ino}"
        return {int(row[row.index(file) - 1]) for row in map(str.split, table) if file in row}
    return set()


def clear() -> None:
    if not holders():
        with contextlib.suppress(OSError):
            os.unlink(PATH)
