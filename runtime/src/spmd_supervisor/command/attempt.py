"""One attempt on one host, from waiting for names until none of its processes is left."""

from __future__ import annotations

import asyncio
import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from spmd_supervisor.command import failures, islands, processes, tpu_lock
from spmd_supervisor.command.child import Child, attempt_folder, spawn
from spmd_supervisor.command.environment import Copy, altered_identity, prepare
from spmd_supervisor.command.kept import Kept
from spmd_supervisor.command.members import member_variables
from spmd_supervisor.command.names import await_names, neighbours
from spmd_supervisor.command.output import Output
from spmd_supervisor.command.pattern import StepPattern
from spmd_supervisor.command.stacks import collect_stacks
from spmd_supervisor.command.standby.crew import Crew
from spmd_supervisor.command.standby.keeping import Standbys
from spmd_supervisor.joining import meeting
from spmd_supervisor.protocol import notes, wire
from spmd_supervisor.protocol.setup import Setup, attempt_variables
from spmd_supervisor.protocol.wording import ATTEMPT_STARTS, classified, one_line

# An exit or a noted failure is seen at once. This is how late a step may be.
_LOOK_SECONDS = 0.5
_DRAIN_SECONDS = 1.0


def copies_for(
    order: wire.Order, setup: Setup, command: Sequence[str], kept: Sequence[Kept]
) -> list[Copy]:
    variables = attempt_variables(order.attempt, order.coordinator)
    variables[meeting.VARIABLE] = str(meeting.seconds_within(order.start_seconds))
    inherited = member_variables(setup, os.environ, order)
    copies = []
    for index in range(setup.processes):
        words, env = prepare(setup, command, inherited, variables, index)
        for one in kept:
            env.update(one.variables(order, index, env))
        copies.append((words, env))
    return copies


class Attempt:
    def __init__(
        self,
        order: wire.Order,
        setup: Setup,
        command: Sequence[str],
        output: Output,
        kept: Sequence[Kept],
        standbys: Standbys,
        on_change: Callable[[], None],
    ) -> None:
        self.number = order.attempt
        self._order, self._setup, self._command = order, setup, command
        self._output, self._kept, self._on_change = output, kept, on_change
        self._standbys, self._roster = standbys, order.roster
        self._report = wire.Report(order.attempt, wire.RESOLVING)
        self._pattern = StepPattern(order.step_pattern)
        self._children: list[Child] = []
        self._kill_at = math.inf
        self._stopped = self._from_standbys = self._leads = False
        self._asked_to_end: set[int] = set()
        self._wake = asyncio.Event()
        self._resolving: asyncio.Task[None] | None = None
        self._collecting: asyncio.Task[None] | None = None

    @property
    def report(self) -> wire.Report:
        if not self._children:
            return self._report
        now = time.monotonic()
        # The processes step together, but each waits for its own input.
        reports = [child.progress.added_to(self._report, now) for child in self._children]
        return replace(reports[0], input_wait=max(report.input_wait for report in reports))

    @property
    def exit_code(self) -> int:
        """As a shell would give it."""
        if self._report.failure is not None:
            return self._report.failure.exit_code
        returned = [child.returned or 0 for child in self._children] or [-signal.SIGTERM]
        return max(map(failures.shell_code, returned))

    def amend(self, order: wire.Order) -> None:
        """Take what may change while the command runs."""
        if order.step_pattern != self._pattern.text:
            self._pattern = StepPattern(order.step_pattern)
        if order.stacks_request != self._order.stacks_request:
            self._collecting = asyncio.create_task(self._answer(order.stacks_request))
        self._order = order

    def pass_on(self, roster: wire.Roster | None) -> None:
        """A second operator may send an older one."""
        if roster is not None and roster != self._roster and self._report.state != wire.IDLE:
            self._roster = islands.newer(self._roster, roster)
            islands.post(self._roster, self._folders())

    def stop(self, grace_seconds: float) -> None:
        if self._report.state == wire.RUNNING:
            self.look()  # What happened before the stop still counts.
            if grace_seconds > 0 and not self._have_all_ended():
                alive = processes.of_command(self._processes())
                for child in self._children:
                    child.expect_to_end(alive)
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
        table = self._processes()
        mains = {pid for child in self._children for pid in notes.main_pids(child.folder)}
        targets = processes.descendants(os.getpid(), table, leaves=mains)
        targets |= mains & processes.of_command(table)
        processes.send(targets, number)
        return targets

    def look(self) -> None:
        """Take in what the command has done since the last look."""
        children = {child.pid: child for child in self._children if child.returned is None}
        ended = dict(processes.reap())
        if self._standbys.was_killed_for_memory(ended):
            for child in self._children:
                child.excuse_a_kill()
        for pid, returned in ended.items():
            if pid in children:
                children[pid].ended(returned)
            self._wake.set()
        if not self._children or self._report.state == wire.IDLE:
            return
        now, had_advanced = time.monotonic(), self.report.advanced
        if unseen := self._output.take_unseen():
            self._children[0].progress.saw_output(self._pattern.steps(unseen), now)
        if not self._pattern.in_use:
            self._children[0].progress.lost_the_pattern(now)
        for child in self._children:
            child.read_notes(now)
        self._change(notice=one_line(self._pattern.problem), resume=self._children[0].resume)
        if self._roster is not None:
            self._take_in_standing(now)
        if self._from_standbys and (why := self._standbys.turned_cold(self._folders())):
            self._change(warm=False, why_cold=one_line(why))
        # Once all have ended, the report waits a moment for the last of their output.
        if not self._have_all_ended():
            self._change(failure=self._first_failure())
        if self.report.advanced != had_advanced:
            self._on_change()

    def _take_in_standing(self, now: float) -> None:
        standing = islands.standing(self._folders())
        if any(one and one.awaited for one in (standing, self._report.standing)):
            for child in self._children:
                child.progress.was_held_up(now)
        self._change(standing=standing)

    async def run(self) -> None:
        copies = self._copies(self._order)
        self._leads = bool(self._order.members) and copies[0][1].get("SPMD_PROCESS_ID") == "0"
        if problem := altered_identity(self._setup, copies[0][1]):
            self._fail_to_start(wire.Failure(wire.CANNOT_RUN, time.time(), 1, one_line(problem)))
        elif await self._names_resolve(copies[0][1]) and await self._mark_the_log():
            self._tend_standbys()
            ready, why_cold = self._standbys.take(copies)
            with ready.folder if ready else attempt_folder(self._setup) as folder:
                if self.number > 0 and self._order.standby:
                    self._report = replace(self._report, why_cold=one_line(why_cold))
                if self._start(copies, folder, ready):
                    await self._watch()
                await self._finish()
        self._change(state=wire.IDLE)

    def _copies(self, order: wire.Order) -> list[Copy]:
        return copies_for(order, self._setup, self._command, self._kept)

    async def _names_resolve(self, env: dict[str, str]) -> bool:
        def tell(problem: str) -> None:
            self._change(notice=one_line(problem))

        if not self._stopped:
            names = await_names(neighbours(env), self._order.addresses, tell)
            self._resolving = asyncio.create_task(names)
            await asyncio.wait([self._resolving])
        return not self._stopped

    async def _mark_the_log(self) -> bool:
        """The mark divides both streams, so it must be out before the command can print."""
        if self.number > 0 and not self._setup.local:
            self._output.remark(ATTEMPT_STARTS.format(self.number))
            await self._output.drain(_DRAIN_SECONDS)
        return not self._stopped

    def _start(self, copies: list[Copy], folder: str, ready: Crew | None) -> bool:
        self._output.forget()
        for index, (command, env) in enumerate(copies):
            own, streams = f"{folder}/{index}", self._output.streams[index]
            try:
                os.makedirs(own, exist_ok=True)
                process = ready.release(index) if ready else spawn(command, env, own, streams)
            except (OSError, ValueError) as error:
                exists = "/" in command[0] and os.path.isfile(command[0])
                failure = failures.cannot_run(command[0], error, time.time(), exists=exists)
                self._fail_to_start(failure)
                return False
            self._children.append(Child(process, own, streams))
        if self._roster is not None:
            islands.post(self._roster, self._folders())
        self._from_standbys = ready is not None
        self._change(state=wire.RUNNING, notice="", warm=self._from_standbys)
        return True

    def _fail_to_start(self, failure: wire.Failure) -> None:
        self._output.remark(failure.summary)
        self._change(failure=failure, notice="")

    async def _watch(self) -> None:
        while time.monotonic() < self._kill_at and not self._is_over():
            await self._look_within(min(_LOOK_SECONDS, self._kill_at - time.monotonic()))
            self._tend_standbys()

    async def _look_within(self, seconds: float) -> None:
        """Sooner if a process ends, or the attempt is stopped."""
        timer = asyncio.get_running_loop().call_later(seconds, self._wake.set)
        await self._wake.wait()
        timer.cancel()
        self._wake.clear()
        self.look()

    def _tend_standbys(self) -> None:
        if not self._order.standby:
            self._standbys.dismiss("the job had no standbys")
            return
        report = self.report
        awaits_a_step = not report.advanced and (self._pattern.in_use or report.step is not None)
        if report.state == wire.RUNNING and report.failure is None and not awaits_a_step:
            coordinator = self._order.next_coordinator or self._order.coordinator
            following = replace(self._order, attempt=self.number + 1, coordinator=coordinator)
            self._standbys.tend(self._folders(), report.advanced, lambda: self._copies(following))
        if self._leads and not self._report.imports:
            self._change(imports=self._standbys.outline())

    def _folders(self) -> list[str]:
        return [child.folder for child in self._children]

    def _processes(self) -> dict[int, int]:
        """Each one's parent, but for the standbys."""
        return self._standbys.left_out_of(processes.parents())

    def _have_all_ended(self) -> bool:
        return all(child.returned is not None for child in self._children)

    def _is_over(self) -> bool:
        if not self._have_all_ended():
            return False
        # A shell dies of SIGTERM at once, while the script that it started is still saving.
        return not (self._asked_to_end and self._asked_to_end & self._processes().keys())

    async def _finish(self) -> None:
        self._report = replace(self._report, state=wire.STOPPING)
        for child in self._children:
            child.killed = True
        while left := processes.of_command(self._processes()):
            processes.send(left, signal.SIGKILL)
            await self._look_within(0.01)
        # Outside a pod, only a job that has taken the machine's TPU can have left it.
        if self._setup.listen_fd is None or os.environ.get("PJRT_DEVICE") == "TPU":
            tpu_lock.clear()
        if await self._output.drain(_DRAIN_SECONDS):
            self._output.end_lines()
            await self._output.drain(_DRAIN_SECONDS)
        self.look()
        for child in self._children:
            child.explain_with(self._output.tail(wire.MAX_DETAIL))
        succeeded = sum(child.succeeded for child in self._children) == self._setup.processes
        self._report = replace(self._report, succeeded=succeeded, failure=self._first_failure())

    def _first_failure(self) -> wire.Failure | None:
        found = [classified(child.failure) for child in self._children if child.failure]
        first = min(found, key=lambda one: (bool(one.about_a_peer), one.time), default=None)
        return first or self._report.failure

    async def _answer(self, request: int) -> None:
        stacks = ""
        if request and self._report.state == wire.RUNNING:
            stacks = await collect_stacks(self._folders(), processes.of_command(self._processes()))
        self._change(stacks_request=request, stacks=stacks)

    def _change(self, **fields: object) -> None:
        changed = replace(self._report, **fields)  # type: ignore[arg-type]
        if changed != self._report:
            self._report = changed
            self._on_change()
