"""How much more memory this process and its neighbours may use, as Linux tells it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

_CGROUPS = "/sys/fs/cgroup"


class Room(NamedTuple):
    """In bytes. Cached files count as free, since the kernel drops them before it kills."""

    free: int
    limit: int


class _Names(NamedTuple):
    limit: str
    usage: str
    cached: tuple[str, str]
    kills: str


_VERSION_1 = _Names(
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
    "memory.oom_control",
)
_VERSION_2 = _Names(
    "memory.max", "memory.current", ("active_file", "inactive_file"), "memory.events"
)


def room() -> Room | None:
    """Under the tightest of the machine and the cgroups around us. None where nothing says."""
    rooms = []
    if machine := _table("/proc/meminfo"):
        rooms.append(Room(machine["MemAvailable:"] * 1024, machine["MemTotal:"] * 1024))
    for folder, names in _cgroups():
        with contextlib.suppress(OSError, ValueError, KeyError):  # No limit reads as "max".
            limit, usage = (_number(f"{folder}/{name}") for name in (names.limit, names.usage))
            counts = _table(f"{folder}/memory.stat")
            rooms.append(Room(limit - usage + sum(counts[name] for name in names.cached), limit))
    return min(rooms, default=None)


def oom_kills() -> int:
    """How many processes of this cgroup the kernel has killed for memory."""
    tables = (_table(f"{folder}/{names.kills}") for folder, names in _cgroups())
    return next(filter(None, tables), {}).get("oom_kill", 0)


def _cgroups() -> Iterator[tuple[str, _Names]]:
    """From our own outwards. A container sees its own at the mount point, whatever its path."""
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as groups:
        for line in groups:
            _, controllers, path = line.strip().split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            root, names = (
                (f"{_CGROUPS}/memory", _VERSION_1) if controllers else (_CGROUPS, _VERSION_2)
            )
            while path != "/":
                yield root + path, names
                path = os.path.dirname(path)
            yield root, names


def _number(path: str) -> int:
    with open(path) as file:
        return int(file.read())


def _table(path: str) -> dict[str, int]:
    with contextlib.suppress(OSError), open(path) as file:
        return {words[0]: int(words[1]) for words in map(str.split, file)}
    return {}
