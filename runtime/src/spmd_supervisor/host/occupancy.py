"""Who has this machine, and which processes are ours.

Locks are names in Linux's abstract socket space. All users share it, it needs no disk, and a name
goes with its holder, however that ends. A process is ours by its descent or by a mark in its
environment, and never by its name.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import signal
import socket

from spmd_supervisor.command import processes
from spmd_supervisor.host.frames import Refused

MARK_VARIABLE = "SPMD_HOST_MARK"
_MACHINE = "\0spmdjob"
_SUPERVISOR = re.compile(r" @spmdjob/([-a-z0-9]+)/")


def take_machine() -> socket.socket:
    if (lock := hold(_MACHINE)) is not None:
        return lock
    with open("/proc/net/unix", encoding="utf-8", errors="replace") as table:
        found = _SUPERVISOR.search(table.read())
    if found is None:
        raise Refused("another spmdjob command is starting a job on it; try again in a moment")
    raise Refused(
        f"it is busy with the job {found[1]}; wait for that to end, or have its owner run "
        f"`spmdjob suspend {found[1]}` or `spmdjob delete {found[1]}`"
    )


def supervisor_address(job: str, instance: str) -> str:
    return f"{_MACHINE}/{job}/{instance}"


def control_address(token: str) -> str:
    """A controller's agent holds this for as long as it hears from it."""
    return f"{_MACHINE}-control/{token}"


def hold(address: str) -> socket.socket | None:
    """None if another has it."""
    lock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        lock.bind(address)
    except OSError as error:
        lock.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return lock


def is_held(address: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(address) == 0


def boot_id() -> str:
    return read_word("/proc/sys/kernel/random/boot_id")


def birth(pid: int) -> str | None:
    """With the boot, it tells a process from any later one with its number. None once it ends."""
    fields = read_word(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return fields[19] if fields and fields[0] != "Z" else None


def sweep(mark: str) -> None:
    """For what has no keeper above it: a keeper's orphans, and what `exec` has left."""
    entry, marked = f"{MARK_VARIABLE}={mark}".encode(), set()
    for pid in processes.parents().keys() - {os.getpid()}:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environment:
            if entry in environment.read().split(b"\0"):
                marked.add(pid)
    processes.send(marked, signal.SIGKILL)


def read_word(path: str) -> str:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read().strip()
    return ""
