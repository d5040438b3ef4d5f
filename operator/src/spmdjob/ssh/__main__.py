"""The controller that `--detach` and `resume` leave behind: `python -m spmdjob.ssh NAME`.

The machines come on standard input. It ends when the job has ended, is suspended or is deleted.
"""

import asyncio
import contextlib
import sys

from spmdjob.errors import SPMDJobError
from spmdjob.ssh import finding
from spmdjob.ssh.naming.site import Site
from spmdjob.ssh.reaching.fleet import Fleet
from spmdjob.ssh.running.steward import Steward, is_at_rest

# The machines may have been deleted, with the job on them.
_ALONE_SECONDS = 3 * 24 * 60 * 60


async def _control(name: str, site: Site) -> None:
    fleet = Fleet(site)
    try:
        await fleet.attend(name, patiently=False)
        await fleet.until(lambda: fleet.connected, _ALONE_SECONDS)
        steward = Steward(await finding.find(fleet, name), lambda words: None)
        tasks = map(asyncio.create_task, [steward.attend(is_at_rest), _until_long_alone(fleet)])
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await fleet.aclose()


async def _until_long_alone(fleet: Fleet) -> None:
    while fleet.connected:
        await fleet.until(lambda: not fleet.connected)
        await fleet.until(lambda: fleet.connected, _ALONE_SECONDS)


if __name__ == "__main__":
    with contextlib.suppress(SPMDJobError):
        asyncio.run(_control(sys.argv[1], Site.from_json(sys.stdin.buffer.read())))
