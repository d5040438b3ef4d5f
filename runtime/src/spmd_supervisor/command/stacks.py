"""Asks the command's main Python processes for their stacks."""

from __future__ import annotations

import asyncio
import contextlib
import glob
import os
import sys
import time
from collections.abc import Iterable

from spmd_supervisor.command import processes
from spmd_supervisor.protocol import notes, wire

NOTHING_RUNS = 3
_PATIENCE_SECONDS = 3.0
_SETTLE_SECONDS = 0.1


def print_stacks() -> int:
    """For `spmdjob stacks`, which runs this in the pod, beside the supervisor."""
    folders = glob.glob(os.path.join(notes.VOLUME, f"{notes.ATTEMPT_PREFIX}*", "*"))
    if not folders:
        return NOTHING_RUNS
    stacks = asyncio.run(collect_stacks(folders, set(processes.parents())))
    sys.stdout.buffer.write(stacks.encode())
    return 0


async def collect_stacks(folders: Iterable[str], alive: set[int]) -> str:
    """As faulthandler prints them, with each process's main thread last."""
    files = {
        pid: (folder, f"{pid}{notes.STACKS_SUFFIX}")
        for folder in folders
        for pid in sorted(notes.main_pids(folder) & alive)
    }
    for file in files.values():
        with contextlib.suppress(OSError):
            os.truncate(os.path.join(*file), 0)
    processes.send(files, notes.STACKS_SIGNAL)

    dumps: list[bytes] = []
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        await asyncio.sleep(_SETTLE_SECONDS)
        before, dumps = dumps, [notes.read(*file, 1024 * 1024) for file in files.values()]
        if all(dumps) and dumps == before:
            break
    share = wire.MAX_STACKS // max(len(dumps), 1) - 1
    texts = (dump.decode(errors="replace")[-share:] or "no answer" for dump in dumps)
    return wire.NEXT_PROCESS.join(texts)
