"""A supervisor process on loopback, standing in for a pod."""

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
from spmd_supervisor import processes
from spmd_supervisor.launch import POD_UID_VARIABLE, SECRET_VARIABLE, Launch
from spmdjob.api.shape import HostId
from spmdjob.api.status import FailureKind, Status
from spmdjob.gang.pod_status import TERMINATED
from spmdjob.gang.world import Pod, Trouble

LOOPBACK = "127.0.0.1"
# Shorter than a pod's, since someone is waiting at the terminal.
GRACE_SECONDS = 5
_EXIT_SECONDS = 2

# Given the host, one of its output streams, and whether that is its standard error.
Reader = Callable[[HostId, IO[bytes], bool], None]


class LocalHost:
    def __init__(
        self,
        host_id: HostId,
        status: Status,
        setup: tuple[Launch, dict[str, str]],
        command: Sequence[str],
        secret: str,
        read_output: Reader,
    ) -> None:
        uid = str(uuid.uuid4())
        self._pod = Pod(
            host_id,
            uid,
            status.attempt,
            time.time(),
            address=LOOPBACK,
            running=True,
            grace_seconds=GRACE_SECONDS,
            round=status.recovery.round,
        )
        self._kill_at: float | None = None
        launch, env = setup
        with socket.create_server((LOOPBACK, 0)) as listener:
            self.port: int = listener.getsockname()[1]
            launch = replace(launch, listen_fd=listener.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", supervisor.__file__, launch.to_json(), *command],
                env=env | {SECRET_VARIABLE: secret, POD_UID_VARIABLE: uid},
                # The supervisor ends everything when this pipe closes, however we ourselves end.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                # Away from the terminal's Ctrl-C, which is ours to turn into an orderly stop.
                start_new_session=True,
            )
        assert self._process.stdout is not None
        assert self._process.stderr is not None
        read_output(host_id, self._process.stdout, False)
        read_output(host_id, self._process.stderr, True)

    def pod(self) -> Pod | None:
        """As it is now, or None once it has been deleted and has ended."""
        if not self._pod.finished:
            if self._kill_at is not None and time.monotonic() > self._kill_at:
                below = processes.descendants(self._process.pid, processes.parents())
                processes.send([self._process.pid, *below], signal.SIGKILL)
            if (returned := self._process.poll()) is not None:
                self._sweep()
                self._pod = replace(
                    self._pod, running=False, finished=True, ending=_ending(returned)
                )
        return None if self._pod.deleted and self._pod.finished else self._pod

    def end(self, *, delete: bool) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._kill_at = self._kill_at or time.monotonic() + _EXIT_SECONDS
        self._pod = replace(self._pod, expired=True, deleted=delete or self._pod.deleted)

    def _sweep(self) -> None:
        """As the end of a container would, for a supervisor that was killed."""
        processes.send(processes.in_session(self._process.pid, processes.parents()), signal.SIGKILL)


def _ending(returned: int) -> Trouble:
    if returned in (0, 128 + signal.SIGTERM):
        return Trouble(TERMINATED, "its supervisor was ended")
    how = f"was killed by signal {-returned}" if returned < 0 else f"exited with code {returned}"
    return Trouble("ContainerExited", f"its supervisor {how}", kind=FailureKind.WORKLOAD)


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
