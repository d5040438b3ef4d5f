"""What the controller asks of a machine before a job starts. It judges none of it."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator, Mapping

from spmd_supervisor.command import processes, tpu_lock
from spmd_supervisor.host import occupancy
from spmd_supervisor.host.folder import Json
from spmd_supervisor.joining.addresses import interfaces

# A GPU's other files are also held by displays and by the driver's own daemon.
_DEVICES = {"tpu": ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*"), "gpu": ("/dev/nvidia-uvm",)}
_SHOWN = 80


def free_bytes(folder: str) -> int:
    found = os.statvfs(folder)
    return found.f_bavail * found.f_frsize if found.f_favail or not found.f_files else 0


def network_identity() -> str:
    """Two hosts with the same are one machine."""
    return f"{occupancy.boot_id()} {os.stat('/proc/self/ns/net').st_ino}"


def has_program(name: str, env: Mapping[str, str]) -> bool:
    places = (os.path.join(folder, name) for folder in os.get_exec_path(env))
    return any(os.path.isfile(place) and os.access(place, os.X_OK) for place in places)


def devices(kind: str) -> Json:
    """Only root sees into another user's process, but anyone sees who has libtpu's lock."""
    files = {os.path.realpath(file) for pattern in _DEVICES[kind] for file in glob.glob(pattern)}
    holders = {pid for pid in processes.parents() if files and files & set(_open_files(pid))}
    holders |= tpu_lock.holders() if kind == "tpu" else set()
    return {
        "found": bool(files or (kind == "gpu" and glob.glob("/dev/nvidia[0-9]*"))),
        "holders": [[pid, _command_of(pid)] for pid in sorted(holders)],
        "anothers_lock": kind == "tpu" and tpu_lock.is_anothers(),
    }


def addresses() -> list[str]:
    """First the one at which sshd was reached, which behind a cloud's NAT is the internal one."""
    found = [*os.environ.get("SSH_CONNECTION", "").split()[2:3], *(own for _, own in interfaces())]
    useless = ("127.", "169.254.", "::1", "fe80:")
    return [address for address in dict.fromkeys(found) if not address.startswith(useless)]


def _open_files(pid: int) -> Iterator[str]:
    for link in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError):
            yield os.readlink(link)


def _command_of(pid: int) -> str:
    return " ".join(occupancy.read_word(f"/proc/{pid}/cmdline").replace("\0", " ").split())[:_SHOWN]
