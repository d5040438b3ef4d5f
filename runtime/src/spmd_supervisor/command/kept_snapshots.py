"""Memory for snapshots, which outlives each attempt.

It is files with no name, which a process opens through /proc. They are empty until `spmd` fills
them, count against the memory of whoever does, and vanish with the supervisor however it ends.
An image's `spmd` may be of another release, so the variables and the files' names are stored forms.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from spmd_supervisor.command import keys
from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.setup import SECRET_VARIABLE, Setup

# The folder of our descriptors, that of the hosts' key, and then those of the process's buffers.
_MEMORY_VARIABLE = "SPMD_SNAPSHOT_MEMORY"
_DISTRUST_VARIABLE = "SPMD_DISTRUST_SNAPSHOTS"
_NAME = "spmd-snapshots"
# Four for each of three Checkpointers.
_BUFFERS = 12


class KeptSnapshots:
    def __init__(self, setup: Setup) -> None:
        self._files: list[int] = []
        self._attempt = wire.NO_ATTEMPT
        if sys.platform == "linux":
            try:
                for _ in range(1 + _BUFFERS * setup.processes):
                    self._files.append(_nameless_file())
                # Not in a variable, since scripts print those.
                secret = os.environ[SECRET_VARIABLE]
                os.write(self._files[0], keys.derived("snapshots", secret))
            except (AttributeError, ImportError, OSError):  # `spmd` warns that it has no memory.
                self.close()

    @property
    def holds_any(self) -> bool:
        return any(os.fstat(buffer).st_size for buffer in self._files[1:])

    def variables(self, order: wire.Order, index: int, env: Mapping[str, str]) -> dict[str, str]:
        variables = {_DISTRUST_VARIABLE: "1"} if order.distrust_snapshots else {}
        if self._files:
            key, *buffers = self._files
            own = buffers[index * _BUFFERS : (index + 1) * _BUFFERS]
            variables[_MEMORY_VARIABLE] = " ".join(map(str, [f"/proc/{os.getpid()}/fd", key, *own]))
        return variables

    def begin(self, order: wire.Order) -> None:
        """Drops suspect snapshots before the command starts, which may need their memory.

        While a slice is left out, the job may train the same steps again, or go back for good.
        """
        was_left_out = bool(order.members) and order.attempt > self._attempt + 1
        self._attempt = order.attempt
        for buffer in self._files[1:] if order.distrust_snapshots or was_left_out else ():
            os.ftruncate(buffer, 0)

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(_NAME)
    import ctypes  # Conda builds its Python for a C library that is older than the call.

    if (file := int(ctypes.CDLL(None).memfd_create(_NAME.encode(), 0))) < 0:
        raise OSError("memfd_create has failed")
    os.set_inheritable(file, False)
    return file
