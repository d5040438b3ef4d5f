"""One run of the command, from waiting for names until none of its processes is left."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from spmd_supervisor import faults, notes, processes, wire
from spmd_supervisor.launch import Launch, attempt_variables, prepare
from spmd_supervisor.names import await_names
from spmd_supervisor.output import Output
from spmd_supervisor.pattern import StepPattern
from spmd_supervisor.progress import Progress
from spmd_supervisor.stacks import collect_stacks

_LOOK_SECONDS = 0.1
_DRAIN_SECONDS = 1.0
_NOTE_BYTES = 256 * 1024
# A killed process leaves it behind, and libtpu then refuses to start.
_LIBTPU_LOCK = "/tmp/libtpu_lockfile"


class Attempt:
    def __init__(
        self,
        order: wire.Order,
        launch: Launch,
        command: Sequence[str],
        output: Output,
        on_change: Callable[[], None],
    ) -> None:
        self.number = order.attempt
        self._order, self._launch, self._command = order, launch, command
        self._output, self._on_change = output, on_change
        self._report = wire.Report(order.attempt, wire.RESOLVING)
        self._pattern = StepPattern(order.step_pattern)
        self._progress = Progress(time.monotonic())
        self._folder = ""
        self._child: subprocess.Popen[bytes] | None = None
        self._oom_kills = 0
        self._kill_at = math.inf
        self._stopped = False
        # Those that we sent SIGTERM. What they do from then on is neither success nor failure.
        self._asked_to_end: set[int] = set()
        self._wake = asyncio.Event()
        self._resolving: asyncio.Task[None] | None = None
        self._collecting: asyncio.Task[None] | None = None

    @property
    def report(self) -> wire.Report:
        return self._progress.added_to(self._report, time.monotonic())

    @property
    def exit_code(self) -> int:
        """As a shell would give it."""
        if self._report.failure is not None:
            return self._report.failure.exit_code
        returned = self._returned
        return faults.shell_code(-signal.SIGTERM if returned is None else returned)

    @property
    def _returned(self) -> int | None:
        return self._child.returncode if self._child else None

    def amend(self, order: wire.Order) -> None:
        """Take what may change while the command runs."""
        if order.step_pattern != self._pattern.text:
            self._pattern = StepPattern(order.step_pattern)
        if order.stacks_request != self._order.stacks_request:
            self._collecting = asyncio.create_task(self._answer(order.stacks_request))
        self._order = order

    def stop(self, grace_seconds: float) -> None:
        if self._report.state == wire.RUNNING:
            self.look()  # What happened before the stop still counts.
            if grace_seconds > 0 and self._returned is None:
                self._asked_to_end = self.forward(signal.SIGTERM)
            self._change(state=wire.STOPPING)
        elif self._resolving is not None:
            self._resolving.cancel()
        self._stopped = True
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)
        self._wake.set()

    def forward(self, number: int) -> set[int]:
        """Signal the command, and through any wrapper its main Python processes, but not their
        helpers: a loader's worker that dies first would keep its parent from saving."""
        if self._child is None or self._report.state == wire.IDLE:
            return set()
        table, mains = processes.parents(), notes.main_pids(self._folder)
        targets = processes.descendants(os.getpid(), table, leaves=mains)
        targets |= mains & processes.of_command(table)
        processes.send(targets, number)
        return targets

    def look(self) -> None:
        """Take in what the command has done since the last look."""
        for pid, returned in processes.reap():
            if self._child is not None and pid == self._child.pid:
                self._child.returncode = returned
                self._wake.set()
        if self._child is None or self._report.state == wire.IDLE:
            return
        now, before = time.monotonic(), self.report
        if unseen := self._output.take_unseen():
            self._progress.saw_output(self._pattern.steps(unseen), now)
        # The runtime rewrites this note in place, so a single read could be half old.
        note = notes.read(self._folder, notes.PROGRESS, 256)
        if note and note == notes.read(self._folder, notes.PROGRESS, 256):
            self._progress.saw_note(note, now)
        if self._report.failure is None and not self._asked_to_end:
            self._look_for_noted_failure()
        self._change(notice=faults.one_line(self._pattern.problem))
        if self.report.advanced != before.advanced:
            self._on_change()

    async def run(self) -> None:
        with tempfile.TemporaryDirectory(prefix="attempt-", dir=self._notes_parent()) as folder:
            self._folder = folder
            variables = attempt_variables(self.number, self._order.coordinator)
            command, env = prepare(self._launch, self._command, os.environ, variables)
            peers = filter(None, env.get("TPU_WORKER_HOSTNAMES", "").split(","))
            self._resolving = asyncio.create_task(
                await_names(peers, self._order.addresses, self._tell_of_wait)
            )
            if self._stopped:
                self._resolving.cancel()
            await asyncio.wait([self._resolving])
            if not self._stopped and self._start(command, {**env, notes.FOLDER_VARIABLE: folder}):
                await self._watch()
                await self._finish()
        self._change(state=wire.IDLE)

    def _notes_parent(self) -> str | None:
        # In a pod, the volume that holds the supervisor: the image's own files may be read-only.
        return None if self._launch.local else os.path.dirname(os.path.dirname(__file__))

    def _tell_of_wait(self, problem: str) -> None:
        self._change(notice=faults.one_line(problem))

    def _start(self, command: list[str], env: dict[str, str]) -> bool:
        if self.number > 0 and not self._launch.local:
            self._output.remark(f"attempt {self.number} starts")
        self._output.forget()
        self._progress = Progress(time.monotonic())
        self._oom_kills = processes.oom_kills()
        try:
            self._child = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=self._output.stdout,
                stderr=self._output.stderr,
                preexec_fn=os.setpgrp,
            )
        except (OSError, ValueError) as error:
            fault = faults.cannot_run(command[0], error, time.time())
            self._output.remark(fault.summary)
            self._change(failure=fault, notice="")
            return False
        self._change(state=wire.RUNNING, notice="")
        return True

    async def _watch(self) -> None:
        while time.monotonic() < self._kill_at and not self._command_is_over():
            timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._wake.set)
            await self._wake.wait()
            timer.cancel()
            self._wake.clear()
            self.look()

    def _command_is_over(self) -> bool:
        if self._returned is None:
            return False
        # A shell dies of SIGTERM at once, while the script that it started is still saving.
        return not (self._asked_to_end and self._asked_to_end & processes.parents().keys())

    async def _finish(self) -> None:
        ended, killed = time.time(), self._returned is None
        self._report = replace(self._report, state=wire.STOPPING)
        while left := processes.of_command(processes.parents()):
            processes.send(left, signal.SIGKILL)
            await asyncio.sleep(0.01)
            self.look()
        if not self._launch.local:
            with contextlib.suppress(OSError):
                os.unlink(_LIBTPU_LOCK)
        deadline = time.monotonic() + _DRAIN_SECONDS
        while not self._output.drained() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self.look()
        self._judge_exit(ended, killed=killed)

    def _judge_exit(self, when: float, *, killed: bool) -> None:
        failure, returned = self._report.failure, self._returned
        if failure is None and not self._asked_to_end and returned is not None:
            out_of_memory = processes.oom_kills() > self._oom_kills
            # A process that was already dying when we killed it keeps its own exit status.
            ours = killed and returned == -signal.SIGKILL and not out_of_memory
            if returned == 0 and notes.exists(self._folder, notes.INTERRUPTED):
                failure = faults.interrupted(when)
            elif returned == 0:
                self._report = replace(self._report, succeeded=True)
            elif not ours:
                exception = faults.from_note(notes.read(self._folder, notes.EXCEPTION, _NOTE_BYTES))
                failure = faults.from_exit(
                    returned, when, out_of_memory=out_of_memory, exception=exception
                )
        if failure is not None and not failure.detail:
            failure = replace(failure, detail=self._output.tail(wire.MAX_DETAIL))
        self._report = replace(self._report, failure=failure)

    def _look_for_noted_failure(self) -> None:
        if note := notes.read(self._folder, notes.FAILURE, _NOTE_BYTES):
            self._change(failure=faults.from_note(note))

    async def _answer(self, request: int) -> None:
        stacks = ""
        if request and self._report.state == wire.RUNNING:
            stacks = await collect_stacks(self._folder)
        self._change(stacks_request=request, stacks=stacks)

    def _change(self, **fields: object) -> None:
        changed = replace(self._report, **fields)  # type: ignore[arg-type]
        if changed != self._report:
            self._report = changed
            self._on_change()
