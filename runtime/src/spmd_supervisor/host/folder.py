"""One host's folder for one job, ~/.spmdjob/jobs/NAME/INDEX. Hosts may share a home folder.

launch    what to run. It is written last and removed first, and never changes
record.*  this host's copy of the SPMDJob and its status
state.*   who controls the job, how new the record is, and the supervisor's life and ending
log-*     the output
scratch   the supervisor's own files

The working folder is one level up, so that stacks and tracebacks are alike on all hosts.

../work      the code, and whatever the job writes beside it
../shipped   which files of `work` are the code
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
from collections.abc import Iterator
from typing import Any

from spmd_supervisor.host.frames import Refused
from spmd_supervisor.host.slots import Slot

FORMAT = 1
_RECORD_ROOM, _STATE_ROOM = 512 * 1024, 256 * 1024
Json = dict[str, Any]


class JobFolder:
    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(os.path.dirname(path))
        self.scratch, self.logs = self._at("scratch"), self._at("log-")
        self.work, self.shipped, self._code_lock = (
            os.path.join(os.path.dirname(path), name) for name in ("work", "shipped", "lock")
        )
        self._record, self._state = Slot(self._at("record")), Slot(self._at("state"))

    @classmethod
    def of(cls, root: str, name: str, index: int) -> JobFolder:
        return cls(os.path.join(root, "jobs", name, str(index)))

    @classmethod
    def all_in(cls, root: str) -> list[JobFolder]:
        launches = glob.glob(os.path.join(glob.escape(root), "jobs", "*", "*", "launch"))
        return [cls(os.path.dirname(launch)) for launch in sorted(launches)]

    def launch(self) -> Json | None:
        try:
            with open(self._at("launch"), "rb") as file:
                launch: Json = json.load(file)
        except (FileNotFoundError, ValueError):
            return None
        if launch["format"] > FORMAT:
            raise Refused(f"it has a job {self.name} from a newer spmdjob; upgrade this one")
        return launch

    def create(self, launch: Json, record: Json) -> None:
        self._record.create(record, _RECORD_ROOM)
        state = {"uid": launch["uid"], "claim": record["stamp"][:2], "stamp": record["stamp"]}
        self._state.create(state, _STATE_ROOM)
        with open(self._at("launch"), "w", encoding="utf-8", opener=_private) as file:
            json.dump({**launch, "format": FORMAT}, file)

    def state(self) -> Json:
        """Empty if the job is not here."""
        with contextlib.suppress(FileNotFoundError), self._locked(fcntl.LOCK_SH):
            return self._state.read() or {}
        return {}

    def record(self) -> Json | None:
        with contextlib.suppress(FileNotFoundError), self._locked(fcntl.LOCK_SH):
            return self._record.read() or None
        return None

    @contextlib.contextmanager
    def editing(self, uid: str, record: Json | None = None) -> Iterator[Json]:
        """The state, which is stored on leaving the block. So is `record`, if the block has given
        the state its stamp."""
        if self.state().get("uid") != uid:
            raise Refused(f"it no longer has the job's files in {self.path}")
        with self._locked(fcntl.LOCK_EX):
            state = self._state.read()
            yield state
            if record is not None and state["stamp"] == record["stamp"]:
                self._record.write(record)
            self._state.write(state)

    @contextlib.contextmanager
    def changing_the_code(self) -> Iterator[None]:
        """Hosts that share their home folder take turns, and the later ones find it done."""
        with open(self._code_lock, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def remove_what_is_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)
            parent = os.path.dirname(self.path)
            if not any(map(str.isdecimal, os.listdir(parent))):
                os.unlink(self._code_lock)
                os.rmdir(parent)

    def clear_scratch(self) -> None:
        import shutil

        shutil.rmtree(self.scratch, ignore_errors=True)

    def remove(self) -> None:
        """All but the code."""
        for file in (self._at("launch"), *glob.glob(glob.escape(self.logs) + "[0-9]*")):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file)
        self._state.remove()
        self._record.remove()
        self.clear_scratch()

    @contextlib.contextmanager
    def _locked(self, how: int) -> Iterator[None]:
        with open(self._at("launch"), "r+b") as file:
            fcntl.flock(file, how)
            yield

    def _at(self, name: str) -> str:
        return os.path.join(self.path, name)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
