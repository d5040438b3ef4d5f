"""What a supervisor is told when it is started. Everything later comes in orders."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

# Passed to the supervisor alone; the command never sees them.
SECRET_VARIABLE = "SPMD_SUPERVISOR_SECRET"
POD_UID_VARIABLE = "SPMD_SUPERVISOR_POD_UID"
# In place of SETUP. The command line of any later release may ask these of a running job's hosts.
PRINT_STACKS, KEEP = "--stacks", "--keep"


@dataclass(frozen=True)
class Setup:
    """The supervisor's first argument, as JSON. The user's command follows it."""

    devices: int
    # The variables that spmdjob set, and then the user's, in order. Only these may be referred to,
    # as in Kubernetes, where an image's own variables are unknown to $(NAME).
    injected: list[str] = field(default_factory=list)
    declared: list[str] = field(default_factory=list)
    # Those of the user's that come from a Secret or the like, and so are never expanded.
    opaque: list[str] = field(default_factory=list)
    # With envFrom the names are not known beforehand, so every variable may be referred to.
    env_from: bool = False
    # Copies of the command, which divide the devices among them.
    processes: int = 1
    gpus: bool = False
    # Outside a pod, its socket. It also means that the supervisor must end when its input closes.
    listen_fd: int | None = None
    # Over ssh, the folder for its own files.
    scratch: str = ""

    @property
    def local(self) -> bool:
        return self.listen_fd is not None and not self.scratch

    def to_json(self) -> str:
        stated = {name: value for name, value in vars(self).items() if value}
        return json.dumps(stated, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Setup:
        return cls(**json.loads(text))


def attempt_variables(attempt: int, coordinator: str) -> dict[str, str]:
    host, _, port = coordinator.rpartition(":")
    return {
        "SPMD_ATTEMPT": str(attempt),
        "SPMD_COORDINATOR": coordinator,
        "SPMD_COORDINATOR_HOST": host,
        "SPMD_COORDINATOR_PORT": port,
        "JAX_COORDINATOR_ADDRESS": coordinator,
    }
