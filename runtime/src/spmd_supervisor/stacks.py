"""Asks the command's main Python processes for their stacks."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time

from spmd_supervisor import notes, processes, wire

_PATIENCE_SECONDS = 3.0
_SETTLE_SECONDS = 0.1


async def collect_stacks(folder: str) -> str:
    """As faulthandler prints them, each process's main thread last."""
    pids = sorted(notes.main_pids(folder) & processes.of_command(processes.parents()))
    names = {pid: f"{pid}{notes.STACKS_SUFFIX}" for pid in pids}
    for name in names.values():
        with contextlib.suppress(OSError):
            os.truncate(os.path.join(folder, name), 0)
    processes.send(pids, notes.STACKS_SIGNAL)

    dumps: list[bytes] = []
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        await asyncio.sleep(_SETTLE_SECONDS)
        before, dumps = dumps, [notes.read(folder, name, 1024 * 1024) for name in names.values()]
        if all(dumps) and dumps == before:
            break
    silent = b"The process did not answer: it is stopped, or stuck in the kernel.\n"
    text = b"\n".join(dump or silent for dump in dumps).decode(errors="replace")
    return text[-wire.MAX_STACKS :]
