"""What the controller asks of a machine before a job starts. It judges none of it."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import socket
import struct
from collections.abc import Iterator, Mapping

from spmd_supervisor.command import processes, tpu_lock
from spmd_supervisor.host import occupancy
from spmd_supervisor.host.folder import Json

# A GPU's other files are also held by displays and by the driver's own daemon.
_DEVICES = {"tpu": ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*"), "gpu": ("/dev/nvidia-uvm",)}
_SIOCGIFADDR = 0x8915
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
    found = [*os.environ.get("SSH_CONNECTION", "").split()[2:3], *_interface_addresses()]
    useless = ("127.", "169.254.", "::1", "fe80:")
    return [address for address in dict.fromkeys(found) if not address.startswith(useless)]


def _interface_addresses() -> Iterator[str]:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                yield socket.inet_ntoa(answer[20:24])
    for row in occupancy.read_word("/proc/net/if_inet6").splitlines():
        yield socket.inet_ntop(socket.AF_INET6, bytes.fromhex(row.split()[0]))


def _open_files(pid: int) -> Iterator[str]:
    for link in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError):
            yield os.readlink(link)


def _command_of(pid: int) -> str:
    return " ".join(occupancy.read_word(f"/proc/{pid}/cmdline").replace("\0", " ").split())[:_SHOWN]
