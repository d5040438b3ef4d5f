"""A job's processes as /proc shows them, here or in the test cluster's pods."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

# Its value is unique to a job, and all of the job's processes inherit it.
MARKER = "BENCHMARK_JOB"
LOADING, READY = "spmd-preloading", "spmd-standby"


class Footprint(NamedTuple):
    resident_mb: float
    private_mb: float
    cpu_seconds: float


def named(marker: str, name: str | None = None) -> list[int]:
    """The job's processes of this name, or all of them."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if name and (process / "comm").read_text().strip() != name:
                continue
            if f"{MARKER}={marker}".encode() in (process / "environ").read_bytes().split(b"\0"):
                found.append(int(process.name))
    return found


def footprint(pid: int) -> Footprint:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    mb = {name: int(size) * 1024 / 1e6 for name, size, _ in map(str.split, lines)}
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
    seconds = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return Footprint(mb["Rss:"], mb["Private_Clean:"] + mb["Private_Dirty:"], seconds)
