"""How a supervisor is set up, and the command and environment that it makes for an attempt."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# Passed to the supervisor alone; the command never sees them.
SECRET_VARIABLE = "SPMD_SUPERVISOR_SECRET"
POD_UID_VARIABLE = "SPMD_SUPERVISOR_POD_UID"

_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_PROCESS_IDS = ("SPMD_PROCESS_ID", "JAX_PROCESS_ID", "JOB_COMPLETION_INDEX")
_COPIES = {
    "TPU_WORKER_ID": "SPMD_HOST_ID",
    "MEGASCALE_SLICE_ID": "SPMD_SLICE_ID",
    "MEGASCALE_NUM_SLICES": "SPMD_NUM_SLICES",
}
_SUSPECT = "an admission webhook or a device plugin has changed it"
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


@dataclass(frozen=True)
class Launch:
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
    # Local mode's socket. It also means that the supervisor must end when its input closes.
    listen_fd: int | None = None

    @property
    def local(self) -> bool:
        return self.listen_fd is not None

    def to_json(self) -> str:
        stated = {name: value for name, value in vars(self).items() if value}
        return json.dumps(stated, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Launch:
        return cls(**json.loads(text))


def attempt_variables(attempt: int, coordinator: str) -> dict[str, str]:
    return {
        "SPMD_ATTEMPT": str(attempt),
        "SPMD_COORDINATOR": coordinator,
        "JAX_COORDINATOR_ADDRESS": coordinator,
    }


def expand(text: str, known: Mapping[str, str]) -> str:
    """Kubernetes' rules: $(NAME) is replaced if it is known, and $$ is one $."""
    return _REFERENCE.sub(lambda m: "$" if m[0] == "$$" else known.get(m[1], m[0]), text)


def prepare(
    launch: Launch,
    command: Sequence[str],
    inherited: Mapping[str, str],
    of_attempt: Mapping[str, str],
    index: int = 0,
) -> tuple[list[str], dict[str, str]]:
    """The command and environment of the host's process `index`."""
    env = {k: v for k, v in inherited.items() if k not in (SECRET_VARIABLE, POD_UID_VARIABLE)}
    visible = env if launch.env_from else launch.injected
    known = {name: env[name] for name in visible if name in env and name not in launch.declared}
    known.update(of_attempt)
    known.update({name: str(int(known[name]) + index) for name in _PROCESS_IDS if name in known})
    for name in launch.declared:
        if name in env:  # An optional Secret may be absent.
            known[name] = env[name] if name in launch.opaque else expand(env[name], known)
    env.update(known)
    _add_defaults(env, launch)
    if launch.gpus and launch.processes > 1:
        env["CUDA_VISIBLE_DEVICES"] = _share_of_gpus(launch, env, index)
    return [expand(word, known) for word in command], env


def altered_identity(launch: Launch, env: Mapping[str, str]) -> str | None:
    """GKE's admission is closed, and may rewrite these. A host with the wrong ones would hang."""
    ours = set(launch.injected) - set(launch.declared)
    for name, source in _COPIES.items():
        if name in ours and env.get(name) != env[source]:
            return f"{name} arrived as {env.get(name)!r}, not {env[source]!r}; {_SUSPECT}"
    if "TPU_WORKER_HOSTNAMES" in ours:
        names = env.get("TPU_WORKER_HOSTNAMES", "")
        hosts = int(env["SPMD_NUM_PROCESSES"]) // int(env["SPMD_NUM_SLICES"])
        if names.count(",") + 1 != hosts:
            return f"TPU_WORKER_HOSTNAMES arrived as {names[:60]!r}, not {hosts} names; {_SUSPECT}"
    return None


def _share_of_gpus(launch: Launch, env: Mapping[str, str], index: int) -> str:
    visible = env.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(launch.devices)))
    count = launch.devices // launch.processes
    return ",".join(visible.split(",")[index * count : (index + 1) * count])


def _add_defaults(env: dict[str, str], launch: Launch) -> None:
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP_FOLDER, env.get("PYTHONPATH")]))
    env.setdefault("PYTHONUNBUFFERED", "1")
    # GKE sets this on TPU nodes. Anywhere else, it keeps JAX and libtpu from asking a cloud
    # metadata address about a TPU that is not there.
    env.setdefault("TPU_SKIP_MDS_QUERY", "true")
    devices = launch.devices // launch.processes
    # Also when a TPU-shaped job computes on the CPU, so that its mesh still fits.
    counted = "xla_force_host_platform_device_count" in env.get("XLA_FLAGS", "")
    if env.get("JAX_PLATFORMS") == "cpu" and not counted:
        env.setdefault("JAX_NUM_CPU_DEVICES", str(devices))
        # With fewer than two threads to a device, XLA deadlocks in a loop that reads no result.
        if devices > 1 and _cores() < 2 * devices:
            env.setdefault("PJRT_NPROC", str(2 * devices))
    # torch_xla's count. Only its CPU client reads it.
    env.setdefault("CPU_NUM_DEVICES", str(devices))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
