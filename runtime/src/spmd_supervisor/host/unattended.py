"""Runs the supervisor on a machine whose controller may never come back.

One with nothing left to do then leaves by itself. Its last report stays on disk, so a controller
that does come back can still tell how the job ended.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from dataclasses import replace

from spmd_supervisor.host.folder import JobFolder
from spmd_supervisor.host.frames import Refused
from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.setup import Setup
from spmd_supervisor.supervisor import Supervisor

_LOOK_SECONDS = 1
_IDLE_SECONDS = 60
# A snapshot would go with the supervisor, and a laptop may stay closed for a weekend.
_SNAPSHOT_SECONDS = 3 * 24 * 60 * 60


def patience(report: wire.Report, *, has_snapshots: bool) -> float:
    """How long an idle supervisor waits for a controller."""
    if report.succeeded:
        return 0
    return _SNAPSHOT_SECONDS if has_snapshots else _IDLE_SECONDS


def supervise(folder: JobFolder, listener: int) -> int:
    launch = folder.launch()
    assert launch is not None
    setup = replace(Setup.from_json(launch["setup"]), listen_fd=listener, scratch=folder.scratch)

    async def run() -> int:
        supervisor = Supervisor(setup, launch["command"])
        giving_up = asyncio.create_task(_give_up_in_time(supervisor))
        code = await supervisor.run()
        last = {"report": json.loads(wire.encode(supervisor.report())), "gave_up": giving_up.done()}
        with contextlib.suppress(Refused), folder.editing(launch["uid"]) as state:
            state["instance"].update(last)
        return code

    return asyncio.run(run())


async def _give_up_in_time(supervisor: Supervisor) -> None:
    needed_at = time.monotonic()
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        report, now = supervisor.report(), time.monotonic()
        if supervisor.is_attended or report.state != wire.IDLE:
            needed_at = now
        elif now > needed_at + patience(report, has_snapshots=supervisor.has_snapshots):
            return supervisor.leave(0)
