"""One running job, whatever runs it, and the faults that it is put through."""

import abc
import json
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks._faults import processes
from benchmarks._faults.notes import Notes, Start, Step
from benchmarks._faults.program import PLAIN_JAX, Program
from tests.jobs import env, eventually

CRASH, EXCEPTION = "Crash", "Exception"
# For the news of a new step to reach the operator, which backs off from a job that makes none.
_SETTLE_SECONDS = 2


class Recovery(NamedTuple):
    fault: Step
    start: Start

    @property
    def seconds(self) -> float:
        return self.start.stepped - self.fault.time

    @property
    def steps_lost(self) -> int:
        return self.fault.step + 1 - self.start.step


class Contender(abc.ABC):
    """Inside its `with` block, the job has made its first step."""

    def __init__(self, program: Program, folder: Path) -> None:
        self.program, self.folder, self.marker = program, folder, uuid.uuid4().hex
        self.notes = Notes(folder, program.hosts)
        self.variables = program.variables | {processes.MARKER: self.marker}

    def __enter__(self) -> Self:
        self.program.lay_out(self.folder)
        try:
            self.start()
            self.first = self.start_after(0)
        except BaseException:
            self.remove()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def remove(self) -> None: ...

    @abc.abstractmethod
    def output(self) -> str:
        """To explain a wait that never ends."""

    def recover(self) -> None:  # noqa: B027
        """Whatever has to be done from outside after a fault."""

    def spec(self) -> dict[str, Any]:
        """For an SPMDJob."""
        program = self.program
        cache = {} if program.keeps_programs else {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        return {
            "hosts": program.hosts,
            "command": program.command,
            "env": env(**self.variables, **cache),
            "restart": {"maxRestarts": 99, "standby": program.standby},
            "progress": {"stepPattern": r"step (\d+)"} if program.script == PLAIN_JAX else ...,
        }

    def until(self, probe: Any, seconds: float = 120) -> Any:
        return eventually(probe, seconds, self.output, pause=0.2)

    def start_after(self, moment: float) -> Start:
        return self.until(lambda: self.notes.start_after(moment), 400)

    def standbys(self) -> list[int]:
        """Those that are ready, once every host has one."""
        ready = processes.named(self.marker, processes.READY)
        return ready if len(ready) >= self.program.hosts else []

    def settle(self) -> None:
        """Wait until the job is past its last fault, and has any standbys ready."""
        furthest = max((fault.step for fault in self.notes.faults()), default=-1)
        self.until(lambda: (steps := self.notes.steps()) and steps[-1].step > furthest)
        time.sleep(_SETTLE_SECONDS)
        if self.program.standby:
            eventually(self.standbys, 90, lambda: f"No standby was ready.\n{self.output()}", 0.2)

    def suffer(self, kind: str, after_step: int = 0) -> Recovery:
        earlier = len(self.notes.faults())
        (self.folder / "draft").write_text(json.dumps([kind, after_step]))
        (self.folder / "draft").rename(self.folder / "fault")
        (fault,) = self.until(lambda: self.notes.faults()[earlier:])
        self.recover()
        return Recovery(fault, self.start_after(fault.time))
