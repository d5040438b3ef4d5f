"""All that a controller may ask of a host. A result is JSON, or a tuple of JSON and bytes.

A request that changes a job names its UID, so that it cannot touch a later job of that name. One
that acts on it also brings the controller's claim, and a later claim voids it.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
import time
import zlib
from typing import Any

from spmd_supervisor.host import code, instances, logbook, occupancy, probes, releases, survey
from spmd_supervisor.host.commands import Commands
from spmd_supervisor.host.folder import JobFolder, Json
from spmd_supervisor.host.frames import Refused
from spmd_supervisor.protocol.setup import PRINT_STACKS

_FULL_BYTES = 2**20
_FIRST_LOOK_SECONDS, _LAST_LOOK_SECONDS = 0.1, 0.5
_CHUNK = 64 * 1024
Claim = list[Any]


class Requests:
    CHANGING = frozenset(["attend", "install", "remove", "put", "release", "start", "end"])

    def __init__(self, root: str) -> None:
        self._root, self._commands = root, Commands()
        self._attended: JobFolder | None = None
        self._lock: socket.socket | None = None
        self._control: socket.socket | None = None
        self._claim: Claim | None = None
        self._listeners: probes.Listeners | None = None
        self._line: socket.socket | None = None
        self._swept: str | None = None
        # An install that is given up is undone by a `remove`, which must not overtake it.
        self._installing = threading.Lock()
        self._removed: set[str] = set()

    def close(self) -> None:
        self._commands.close()
        self._installing.acquire()

    def attend(self, name: str, index: int) -> None:
        """The job that later requests are about, and this host's place in it."""
        self._attended = None
        folder = JobFolder.of(self._root, name, index)
        if launch := folder.launch():
            instances.refuse_anothers(folder, launch)
        self._attended = folder

    def sight(self) -> Json | None:
        if (folder := self._attended) is None:
            return None
        # First, since a keeper notes its ending just before it goes.
        before = folder.state().get("instance")
        alive = instances.is_alive(before)
        if not (state := folder.state()):
            return {}
        if instance := state.get("instance"):
            alive = alive or (instance != before and instances.is_alive(instance))
            instance.update(alive=alive, rebooted=instance["boot"] != occupancy.boot_id())
            if not (alive or "code" in instance or self._swept == instance["uid"]):
                self._swept = instance["uid"]
                self._sweep_after(folder, instance)
        control = occupancy.control_address(state["claim"][1])
        if self._claim == state["claim"] and self._control is None:
            self._control = occupancy.hold(control)
        full = survey.free_bytes(folder.path) < _FULL_BYTES
        return {**state, "controlled": occupancy.is_held(control), "full": full}

    def records(self, name: str | None) -> list[Json]:
        folders = (one for one in JobFolder.all_in(self._root) if name in (None, one.name))
        return [record for folder in folders if (record := folder.record())]

    def record(self) -> Json | None:
        return self._folder.record()

    def survey(self, program: str | None, launch: Json, device: str | None) -> Json:
        """It takes the machine too, so that of two jobs that start at once, only one is let in."""
        busy = ""
        try:
            self._lock = self._lock or occupancy.take_machine()
        except Refused as error:
            busy = str(error)
        env = instances.environment({**launch, "python": sys.executable})
        return {
            "busy": busy,
            "identity": survey.network_identity(),
            "free": survey.free_bytes(self._root),
            "path": env.get("PATH", ""),
            "has_program": program is None or survey.has_program(program, env),
            "devices": device and survey.devices(device),
            "addresses": survey.addresses(),
        }

    def listen(self, ports: list[int], word: str) -> Json:
        """Until the job is installed."""
        self._listeners = probes.Listeners(ports, word)
        return {"ports": self._listeners.ports, "taken": self._listeners.taken}

    def probe(self, targets: list[tuple[str, int, str]]) -> list[str]:
        return probes.try_all(targets)

    def resolve(self, name: str) -> str:
        return str(socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)[0][4][0])

    def lacking(self, listing: code.Listing) -> list[str]:
        return code.lacking(self._folder, listing)

    def install(
        self, launch: Json, record: Json, listing: code.Listing, sizes: Json, data: bytes
    ) -> list[str]:
        """`data` has the files of `sizes`, compressed together. Returns those set aside."""
        if self._listeners is not None:
            self._listeners.close()
        folder, whole, contents, offset = self._folder, zlib.decompress(data), {}, 0
        if folder.launch():
            raise Refused(f"it has just been given another job {folder.name}")
        for path, size in sizes.items():
            contents[path], offset = whole[offset : offset + size], offset + size
        launch = {**launch, "python": sys.executable, "machine": instances.identity()}
        self._claim = record["stamp"][:2]
        self._control = occupancy.hold(occupancy.control_address(record["stamp"][1]))
        with self._installing:
            if launch["uid"] in self._removed:
                return []
            os.makedirs(folder.path, 0o700, exist_ok=True)
            folder.remove()
            with folder.changing_the_code():
                set_aside = code.install(folder, listing, contents)
            folder.create(launch, record)
        releases.prune(self._root)
        return set_aside

    def remove(self, uid: str, keep_code: bool) -> str | None:
        """Returns the folder with what the job has written, if there is any."""
        with self._installing:
            self._removed.add(uid)
            return self._remove(self._folder, uid, keep_code)

    def _remove(self, folder: JobFolder, uid: str, keep_code: bool) -> str | None:
        if launch := folder.launch():
            if launch["uid"] != uid:
                return None
            if instances.is_alive(folder.state().get("instance")):
                raise Refused("a process of the job has not ended")
            occupancy.sweep(instances.mark_of(launch))
        folder.remove()
        if keep_code:
            return None
        with contextlib.suppress(FileNotFoundError), folder.changing_the_code():
            code.withdraw(folder)
        folder.remove_what_is_empty()
        return folder.work if os.path.exists(folder.work) else None

    def put(self, uid: str, claim: Claim, record: Json | None) -> bool:
        """Returns whether the claim stands."""
        with self._folder.editing(uid, record) as state:
            if claim < state["claim"]:
                return False
            state["claim"] = claim
            if record is not None:
                state["stamp"] = max(state["stamp"], record["stamp"])
        if claim != self._claim:
            self._claim, self._control = claim, None
        return True

    def release(self, claim: Claim) -> None:
        """So that another controller may take over, and start the job."""
        if claim == self._claim:
            self._claim = self._control = self._lock = None

    def start(self, uid: str, claim: Claim, instance: Json) -> None:
        folder = self._folder
        with folder.editing(uid) as state:
            if claim < state["claim"] or instances.is_alive(state.get("instance")):
                return
            lock, self._lock = self._lock or occupancy.take_machine(), None
            with lock:
                state["instance"] = instances.start(folder, self._launch, instance, lock)

    def end(self, uid: str, claim: Claim, instance: str, delete: bool) -> None:
        with self._folder.editing(uid) as state:
            found = state.get("instance")
            if claim >= state["claim"] and found and found["uid"] == instance:
                found.update(expired=True, deleted=delete or found.get("deleted", False))
                instances.end(found)

    def dial(self, instance: str) -> None:
        """A line to the supervisor, in place of any earlier one."""
        if self._line is not None:
            with contextlib.suppress(OSError):
                self._line.shutdown(socket.SHUT_RDWR)
        self._line = socket.socket(socket.AF_UNIX)
        self._line.connect(occupancy.supervisor_address(self._folder.name, instance))

    def hear(self) -> tuple[None, bytes]:
        assert self._line is not None
        return None, self._line.recv(_CHUNK)

    def tell(self, data: bytes) -> None:
        assert self._line is not None
        self._line.sendall(data)

    def log_span(self, tail: int | None, attempt: int | None) -> list[int]:
        prefix = self._folder.logs
        start = 0 if tail is None else logbook.start_of_tail(prefix, tail, attempt)
        return [start, logbook.end(prefix)]

    def log(self, position: int, attempt: int | None, wait: float) -> tuple[int, bytes]:
        deadline, pause = time.monotonic() + wait, _FIRST_LOOK_SECONDS
        while True:
            reached, lines = logbook.read(self._folder.logs, position, attempt)
            if reached != position or time.monotonic() >= deadline:
                return reached, lines
            time.sleep(pause)
            pause = min(1.5 * pause, _LAST_LOOK_SECONDS)

    def run(self, command: list[str], timeout: float | None, most: int) -> tuple[Json, bytes]:
        launch = self._launch
        cwd = instances.working_folder(self._folder, launch)
        return self._commands.run(command, instances.environment(launch), cwd, timeout, most)

    def stacks(self, timeout: float, most: int) -> tuple[Json, bytes]:
        command = [*instances.entry_point(self._launch), PRINT_STACKS, self._folder.scratch]
        return self.run(command, timeout, most)

    def _sweep_after(self, folder: JobFolder, instance: Json) -> None:
        """A keeper that was killed may have left processes behind, unless a new one has come."""
        with contextlib.suppress(Refused), folder.editing(self._launch["uid"]) as state:
            if state["instance"]["uid"] == instance["uid"]:
                occupancy.sweep(instances.mark_of(self._launch))

    @property
    def _folder(self) -> JobFolder:
        assert self._attended is not None
        return self._attended

    @property
    def _launch(self) -> Json:
        if (launch := self._folder.launch()) is None:
            raise Refused(f"it no longer has the job's files in {self._folder.path}")
        return launch
