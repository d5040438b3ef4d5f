"""Runs a command beside the job, for `spmdjob exec` and `spmdjob stacks`."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence

from spmd_supervisor.host.folder import Json

_LOOK_SECONDS = 0.05
_CHUNK = 64 * 1024


class Commands:
    def __init__(self) -> None:
        self._running: set[subprocess.Popen[bytes]] = set()

    def run(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        timeout: float | None,
        most: int,
    ) -> tuple[Json, bytes]:
        """Its code, which is None if it timed out, and up to `most` bytes of each stream."""
        try:
            process = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            code = 127 if isinstance(error, FileNotFoundError) else 126
            return {"code": code, "split": 0, "problem": f"{error.filename}: {error.strerror}"}, b""
        self._running.add(process)
        with process:
            out, err = _collect(process, time.monotonic() + (timeout or float("inf")), most)
            returned = process.poll()
            _kill(process)
        self._running.discard(process)
        if returned is not None and returned < 0:
            returned = 128 - returned
        return {"code": returned, "split": len(out), "problem": ""}, out + err

    def close(self) -> None:
        for process in list(self._running):
            _kill(process)


def _collect(process: subprocess.Popen[bytes], deadline: float, most: int) -> list[bytes]:
    """Never to the end of a pipe, which something in the background may hold open."""
    assert process.stdout is not None
    assert process.stderr is not None
    kept = {stream.fileno(): b"" for stream in (process.stdout, process.stderr)}
    still_open = list(kept)
    while time.monotonic() < deadline:
        has_ended = process.poll() is not None
        for stream in select.select(still_open, [], [], 0 if has_ended else _LOOK_SECONDS)[0]:
            if chunk := os.read(stream, _CHUNK):
                kept[stream] += chunk[: most - len(kept[stream])]
            else:
                still_open.remove(stream)
        if has_ended:
            break
    return list(kept.values())


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
