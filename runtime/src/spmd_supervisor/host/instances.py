"""Starts and ends a job's keeper on this machine, and says how it stands."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import threading

from spmd_supervisor.command import processes
from spmd_supervisor.host import occupancy
from spmd_supervisor.host.folder import JobFolder, Json
from spmd_supervisor.host.frames import Refused
from spmd_supervisor.host.keeper import END_SIGNAL
from spmd_supervisor.joining import addresses
from spmd_supervisor.protocol import notes
from spmd_supervisor.protocol.setup import KEEP, POD_UID_VARIABLE, SECRET_VARIABLE

# What ends with this connection, or is left from some other job.
_NOT_INHERITED = ("SSH_", "SPMD_")


def environment(launch: Json) -> dict[str, str]:
    """The login's, as `ssh HOST COMMAND` would have it, and then the job's."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    env.update(launch["env"])
    # PyTorch's Gloo would listen where the machine's name leads, which on Debian is its loopback.
    number = addresses.OF_THE_HOST in env and addresses.on_an_interface(env[addresses.OF_THE_HOST])
    if number and (interface := addresses.interface_with(number)):
        env.setdefault("GLOO_SOCKET_IFNAME", interface)
    if launch["leads_the_path"]:
        env["PATH"] = os.pathsep.join([os.path.dirname(launch["python"]), env.get("PATH", "")])
    return env


def working_folder(folder: JobFolder, launch: Json) -> str:
    return folder.work if launch["has_code"] else os.path.expanduser("~")


def entry_point(launch: Json) -> list[str]:
    """Of the release that the job began with, so that all its hosts keep to one."""
    release = os.path.join(os.path.dirname(notes.VOLUME), launch["release"])
    return [launch["python"], "-I", "-S", os.path.join(release, "spmd_supervisor", "__main__.py")]


def mark_of(launch: Json) -> str:
    return str(launch["env"][occupancy.MARK_VARIABLE])


def is_alive(instance: Json | None) -> bool:
    if instance is None or instance["boot"] != occupancy.boot_id():
        return False
    return (born := occupancy.birth(instance["pid"])) is not None and born == instance["birth"]


def start(folder: JobFolder, launch: Json, instance: Json, lock: socket.socket) -> Json:
    """Returns `instance`, with what tells its keeper from any other process."""
    folder.clear_scratch()
    os.mkdir(folder.scratch)
    credentials = {SECRET_VARIABLE: launch["secret"], POD_UID_VARIABLE: instance["uid"]}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(occupancy.supervisor_address(folder.name, instance["uid"]))
        listener.listen()
        keeper = subprocess.Popen(
            [*entry_point(launch), KEEP, folder.path, str(listener.fileno())],
            env={**environment(launch), **credentials},
            cwd=working_folder(folder, launch),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno(), lock.fileno()],
            start_new_session=True,
        )
    born = occupancy.birth(keeper.pid)
    threading.Thread(target=keeper.wait, daemon=True).start()
    return {**instance, "pid": keeper.pid, "birth": born, "boot": occupancy.boot_id()}


def end(instance: Json) -> None:
    if is_alive(instance):
        for number in (END_SIGNAL, signal.SIGCONT):
            processes.send([instance["pid"]], number)


def identity() -> list[str]:
    return [socket.gethostname(), occupancy.read_word("/etc/machine-id")]


def refuse_anothers(folder: JobFolder, launch: Json) -> None:
    """With a home folder that is shared, its keeper would seem to us to have died in a reboot."""
    if not any(ours and ours == its for ours, its in zip(identity(), launch["machine"])):
        raise Refused(
            f"it shares its home folder with {launch['machine'][0]}, which has a job "
            f"{folder.name} in this place; give that job's hosts in order, or use another name"
        )
