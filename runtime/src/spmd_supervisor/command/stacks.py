"""Asks the command's main Python processes for their stacks."""

from __future__ import annotations

import asyncio
import contextlib
import glob
import os
import sys
import time
from collections.abc import Iterable

from spmd_supervisor.command import journal, processes, waits
from spmd_supervisor.joining import addresses
from spmd_supervisor.protocol import notes, standby, wire

NOTHING_RUNS = 3
_PATIENCE_SECONDS = 3.0
_SETTLE_SECONDS = 0.1


def print_stacks(scratch: str = notes.VOLUME) -> int:
    """For `spmdjob stacks`, which runs this on the host, beside the supervisor."""
    folders = glob.glob(os.path.join(glob.escape(scratch), f"{notes.ATTEMPT_PREFIX}*", "*"))
    folders = [folder for folder in folders if not standby.is_waiting(folder)]
    if not folders:
        return NOTHING_RUNS
    stacks = asyncio.run(collect_stacks(folders, set(processes.parents())))
    sys.stdout.buffer.write(stacks.encode())
    return 0


async def collect_stacks(folders: Iterable[str], alive: set[int]) -> str:
    """As faulthandler prints them, with each process's main thread last."""
    mains = {pid: folder for folder in folders for pid in sorted(_shown(folder, alive))}
    reads = {folder: _reads(folder, alive) for folder in set(mains.values())}
    files = {
        read.pid: (folder, f"{read.pid}{notes.READER_STACKS_SUFFIX}")
        for folder in reads
        for read in reads[folder]
    }
    files.update({pid: (folder, f"{pid}{notes.STACKS_SUFFIX}") for pid, folder in mains.items()})
    dumps = await _ask(files)
    share = wire.MAX_STACKS // max(len(mains), 1) - 1
    now = time.time_ns()
    texts = (waits.with_the_wait(pid, dumps, reads[folder], now) for pid, folder in mains.items())
    if addresses.OF_THE_HOST in os.environ:  # Machines may each have another user.
        texts = (text.replace('File "' + os.path.expanduser("~/"), 'File "~/') for text in texts)
    return wire.NEXT_PROCESS.join(text[-share:] or "no answer" for text in texts)


def _shown(folder: str, alive: set[int]) -> set[int]:
    """A launcher only waits for its trainer, and would be taken for the place of the stall."""
    mains = notes.main_pids(folder) & alive
    events = notes.read(folder, notes.JOURNAL, journal.MOST_BYTES).decode(errors="replace")
    return mains & journal.trainers(events) or mains


def _reads(folder: str, alive: set[int]) -> list[waits.Read]:
    found = []
    for pid in notes.pids_with(folder, notes.READS_SUFFIX) & alive:
        note = notes.read(folder, f"{pid}{notes.READS_SUFFIX}", notes.READS_BYTES)
        found += waits.reads_in(pid, note)
    return found


async def _ask(files: dict[int, tuple[str, str]]) -> dict[int, str]:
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
    return {pid: dump.decode(errors="replace") for pid, dump in zip(files, dumps)}
