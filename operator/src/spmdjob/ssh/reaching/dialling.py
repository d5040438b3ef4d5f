"""A command's connections, in a thread of their own."""

import subprocess
import sys

from spmdjob.access.calling import Caller, end_other_tasks
from spmdjob.ssh.naming.site import Site
from spmdjob.ssh.reaching.fleet import Fleet


class Dialling:
    def __init__(self, site: Site) -> None:
        async def begin() -> Fleet:
            return Fleet(site)

        self.caller = Caller()
        self.fleet = self.caller.call(begin())

    def hand_over(self, job_name: str) -> None:
        """To a process that outlives this one."""
        command = [sys.executable, "-P", "-m", "spmdjob.ssh", job_name]
        nowhere = subprocess.DEVNULL
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True
        )
        assert process.stdin is not None
        with process.stdin as pipe:
            pipe.write(self.fleet.site.to_json().encode())

    def close(self) -> None:
        async def end() -> None:
            await self.fleet.aclose()
            await end_other_tasks()

        if not self.caller.loop.is_closed():
            self.caller.call(end())
            self.caller.close()
