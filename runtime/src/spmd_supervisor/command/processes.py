"""Finding, signalling and reaping the command's processes.

They are found by descent, since a process group or session can be left. Orphans stay descendants
because the supervisor is PID 1, or has asked Linux to adopt them.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    if sys.platform == "linux" and os.getpid() != 1:
        with contextlib.suppress(ImportError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def parents() -> dict[int, int]:
    """Every process's parent, zombies included: one may still have threads that hold a device."""
    if not os.path.exists("/proc/self/stat"):
        with subprocess.Popen(["ps", "-Ao", "pid=,ppid="], stdout=subprocess.PIPE) as ps:
            rows = [map(int, line.split()) for line in ps.communicate()[0].splitlines()]
        return {pid: parent for pid, parent in rows if pid != ps.pid}
    table = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            table[int(name)] = int(stat.read().rpartition(b")")[2].split()[1])
    return table


def descendants(root: int, table: dict[int, int], leaves: Collection[int] = ()) -> set[int]:
    """All below `root`, but not what is below any of `leaves`."""
    children: dict[int, list[int]] = {}
    for pid, parent in table.items():
        children.setdefault(parent, []).append(pid)
    found: set[int] = set()
    frontier = [root]
    while frontier:
        below = set(children.get(frontier.pop(), ())) - found
        found |= below
        frontier += below.difference(leaves)
    return found


def in_session(leader: int, table: dict[int, int]) -> set[int]:
    """For where orphans are not adopted: on macOS, or once a local supervisor has been killed."""
    found = set()
    for pid in table:
        with contextlib.suppress(OSError):
            if pid != leader and os.getsid(pid) == leader:
                found.add(pid)
    return found


def of_command(table: dict[int, int]) -> set[int]:
    adopted = descendants(os.getpid(), table)
    return adopted if sys.platform == "linux" else adopted | in_session(os.getpid(), table)


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def reap() -> Iterator[tuple[int, int]]:
    """Each child that has ended, with its exit code, or minus the signal that ended it."""
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            yield pid, os.waitstatus_to_exitcode(status)
