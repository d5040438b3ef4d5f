"""Keeps a run from taking the machine down.

The whole test cluster, the operator and the simulated hosts share one memory cap, which the kernel
enforces. The measures on simulated hosts stop before they get there, and after a fixed time.
"""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.scale.kubelets import HOSTS_PER_SLICE
from tests.testcluster import cgroups

_GB = 10**9
# Kept free below the cap, and on the machine. With less, the kernel drops the pages of the running
# programs, and the API server stalls before the run can stop and clear up.
_SPARE_BYTES = _GB
_LONGEST_SECONDS = 3600
_LOOK_SECONDS = 0.5


class Stopped(Exception):
    pass


def _setting(name: str, default: float, least: float) -> float:
    given = os.environ.get(name, str(default))
    with contextlib.suppress(ValueError):
        if least <= float(given) < float("inf"):
            return float(given)
    raise SystemExit(f"{name} must be a number of {least:g} or more, not {given!r}")


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def _machine_bytes(kind: str) -> int:
    return _figures(Path("/proc/meminfo"))[f"{kind}:"] * 1024


def cap_bytes() -> int:
    half = _machine_bytes("MemTotal") / 2 / _GB
    return int(_setting("SCALE_MEMORY_GB", min(half, 10), 2) * _GB)


def most_hosts() -> int:
    """In whole slices, for a machine that cannot hold the largest job."""
    return int(_setting("SCALE_HOSTS", 10_000, 160)) // HOSTS_PER_SLICE * HOSTS_PER_SLICE


def _file(version_2: str, version_1: str) -> Path:
    path = cgroups.memory_folder() / version_2
    return path if path.exists() else path.with_name(version_1)


def used_bytes() -> int:
    """Less the files that are cached, which the kernel can drop."""
    stat = _figures(cgroups.memory_folder() / "memory.stat")
    cached = sum(stat.get(f"total_{kind}", stat[kind]) for kind in ("active_file", "inactive_file"))
    return int(_file("memory.current", "memory.usage_in_bytes").read_text()) - cached


@contextlib.contextmanager
def capped() -> Iterator[None]:
    cap, used, limit = cap_bytes(), used_bytes(), _file("memory.max", "memory.limit_in_bytes")
    if used > cap - _SPARE_BYTES:
        raise SystemExit(
            f"The idle cluster takes {used / _GB:.1f} GB and the cap is {cap / _GB:.1f} GB. "
            f"Set SCALE_MEMORY_GB above {(used + _SPARE_BYTES) / _GB:.1f}."
        )
    with contextlib.ExitStack() as undo:
        for stop in (signal.SIGTERM, signal.SIGHUP):
            undo.callback(signal.signal, stop, signal.signal(stop, signal.default_int_handler))
        undo.callback(limit.write_text, limit.read_text())
        limit.write_text(str(cap))
        yield


class Guard:
    def __init__(self) -> None:
        self.peak_bytes = 0

    async def watch(self) -> None:
        """Until it is cancelled, or raises Stopped."""
        cap, deadline = cap_bytes(), time.monotonic() + _LONGEST_SECONDS
        while True:
            self.peak_bytes = max(self.peak_bytes, used_bytes())
            if self.peak_bytes > cap - _SPARE_BYTES:
                raise Stopped(
                    f"it came within {_SPARE_BYTES / _GB:g} GB of its {cap / _GB:g} GB cap"
                )
            if _machine_bytes("MemAvailable") < _SPARE_BYTES:
                raise Stopped(f"the machine has less than {_SPARE_BYTES / _GB:g} GB left")
            if time.monotonic() > deadline:
                raise Stopped(f"it has run for {_LONGEST_SECONDS // 60} minutes")
            await asyncio.sleep(_LOOK_SECONDS)
