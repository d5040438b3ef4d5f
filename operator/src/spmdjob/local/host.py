"""One host's supervisor, as a child process that listens on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import IO

from spmd_supervisor import __main__ as supervisor
from spmd_supervisor.command import processes
from spmd_supervisor.protocol.setup import POD_UID_VARIABLE, SECRET_VARIABLE, Setup
from spmdjob.api.shape import HostId
from spmdjob.api.status import Status
from spmdjob.control import endings
from spmdjob.decide.world import Evidence, Instance

LOOPBACK = "127.0.0.1"
# Short, since someone is waiting at the terminal.
GRACE_SECONDS = 5
_EXIT_SECONDS = 2

# Given the host, one of its output streams, and whether that is its standard error.
Reader = Callable[[HostId, IO[bytes], bool], None]


class LocalHost:
    def __init__(
        self,
        host_id: HostId,
        status: Status,
        setup: tuple[Setup, dict[str, str]],
        command: Sequence[str],
        secret: str,
        read_output: Reader,
    ) -> None:
        uid = str(uuid.uuid4())
        self._kill_at: float | None = None
        argument, env = setup
        with socket.create_server((LOOPBACK, 0)) as listener:
            port = listener.getsockname()[1]
            argument = replace(argument, listen_fd=listener.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", supervisor.__file__, argument.to_json(), *command],
                env=env | {SECRET_VARIABLE: secret, POD_UID_VARIABLE: uid},
                # The supervisor ends everything when this pipe closes, however we ourselves end.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                # Away from the terminal's Ctrl-C, which is ours to turn into an orderly stop.
                start_new_session=True,
            )
        self._instance = Instance(
            host_id,
            uid,
            status.attempt,
            time.time(),
            address=LOOPBACK,
            port=port,
            running=True,
            grace_seconds=GRACE_SECONDS,
            wave=status.recovery.wave,
        )
        assert self._process.stdout is not None
        assert self._process.stderr is not None
        read_output(host_id, self._process.stdout, False)
        read_output(host_id, self._process.stderr, True)

    def instance(self) -> Instance | None:
        """As it is now, or None once it has been deleted and has ended."""
        if not self._instance.finished:
            if self._kill_at is not None and time.monotonic() > self._kill_at:
                self._kill()
            if (returned := self._process.poll()) is not None:
                self._sweep()
                self._instance = replace(
                    self._instance, running=False, finished=True, ending=_ending(returned)
                )
        return None if self._instance.deleted and self._instance.finished else self._instance

    def end(self, *, delete: bool) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._kill_at = self._kill_at or time.monotonic() + _EXIT_SECONDS
        self._instance = replace(
            self._instance, expired=True, deleted=delete or self._instance.deleted
        )

    def take_away(self, why: Evidence) -> None:
        """With no warning, as when a machine is lost."""
        if not (self._instance.finished or self._instance.disruption):
            self._instance = replace(self._instance, disruption=why)
            self._kill()

    def _kill(self) -> None:
        below = processes.descendants(self._process.pid, processes.parents())
        processes.send([self._process.pid, *below], signal.SIGKILL)

    def _sweep(self) -> None:
        """A supervisor that was killed has left its processes behind."""
        processes.send(processes.in_session(self._process.pid, processes.parents()), signal.SIGKILL)


def _ending(returned: int) -> Evidence:
    return endings.ENDED if returned in (0, 128 + signal.SIGTERM) else endings.died(returned)


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
