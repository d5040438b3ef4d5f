"""The supervisor's life: obey the newest order, one attempt at a time, until told to exit.

Attempts only go up. An order for an older attempt is ignored, and an attempt that has been stopped
never starts, so a late or repeated order, or a second operator's, can do no harm.
"""

from __future__ import annotations

import asyncio
import math
import os
import signal
import socket
from collections.abc import Sequence
from dataclasses import replace

from spmd_supervisor.command import processes
from spmd_supervisor.command.attempt import Attempt, copies_for
from spmd_supervisor.command.kept_programs import KeptPrograms
from spmd_supervisor.command.kept_snapshots import KeptSnapshots
from spmd_supervisor.command.output import Output
from spmd_supervisor.command.standby.keeping import Standbys
from spmd_supervisor.joining.addresses import listen_everywhere
from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.server import Server
from spmd_supervisor.protocol.setup import POD_UID_VARIABLE, SECRET_VARIABLE, Setup

_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_NEVER_RAN = 128 + signal.SIGTERM


class Supervisor:
    def __init__(self, setup: Setup, command: Sequence[str]) -> None:
        self._setup, self._command = setup, command
        credentials = wire.Credentials(os.environ[SECRET_VARIABLE], os.environ[POD_UID_VARIABLE])
        self._server = Server(credentials, self._obey, self.report)
        self._output = Output(setup.processes, to_container_log=not setup.local)
        self._standbys = Standbys(setup, self._output.streams)
        self._snapshots = KeptSnapshots(setup)
        self._kept = (self._snapshots, KeptPrograms(setup))
        self._attempt: Attempt | None = None
        self._newest = wire.NO_ATTEMPT
        self._next: wire.Order | None = None
        self._terminating = False
        self._leaving = False
        self._patient = setup.local
        self._wake = asyncio.Event()

    @property
    def is_attended(self) -> bool:
        return self._server.is_attended

    @property
    def has_snapshots(self) -> bool:
        return self._snapshots.holds_any

    async def run(self) -> int:
        processes.adopt_orphans()
        self._listen_to_signals()
        await self._server.start(self._listener())
        while not self._leaving:
            await self._wake.wait()
            self._wake.clear()
            if self._next is not None and not self._leaving:
                order, self._next = self._next, None
                self._snapshots.begin(order)
                self._attempt = Attempt(
                    order,
                    self._setup,
                    self._command,
                    self._output,
                    self._kept,
                    self._standbys,
                    self._server.announce,
                )
                self._server.announce()
                await self._attempt.run()
        await self._standbys.close()
        for kept in self._kept:
            kept.close()
        # A container's log is always read. A terminal's pager may take as long as it likes.
        while not await self._output.drain(1) and self._patient:
            pass
        return self._attempt.exit_code if self._attempt else _NEVER_RAN

    def _listener(self) -> socket.socket:
        if self._setup.listen_fd is not None:
            return socket.socket(fileno=self._setup.listen_fd)
        return listen_everywhere(wire.PORT)

    def _listen_to_signals(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, self._reap)
        loop.add_signal_handler(signal.SIGTERM, self._terminate)
        for number in _FORWARDED:
            loop.add_signal_handler(number, self._forward, number)
        if self._setup.listen_fd is not None:
            loop.add_reader(0, self._abandon)

    def report(self) -> wire.Report:
        attempt = self._attempt
        report = attempt.report if attempt else wire.Report()
        if report.state == wire.IDLE and report.attempt < self._newest and self._next is None:
            report = wire.Report(self._newest)  # Stopped before it could start.
        return replace(report, terminating=self._terminating)

    def _obey(self, order: wire.Order) -> None:
        if order.attempt < self._newest:
            return
        attempt, is_new = self._attempt, order.attempt > self._newest
        self._newest = order.attempt
        if attempt is not None and attempt.number < order.attempt:
            attempt.stop(0)  # This host was cut off when that attempt ended.
        elif attempt is not None:
            attempt.pass_on(order.roster)
        if order.action != wire.RUN:
            self._next = None
            if attempt is not None:
                attempt.stop(order.grace_seconds)
            self._leaving |= order.action == wire.EXIT
            if order.imports and attempt is None and not self._leaving:
                first = replace(order, attempt=order.attempt + 1, members=())
                copies = copies_for(first, self._setup, self._command, self._kept)
                self._standbys.borrow(order.imports, copies)
            self._server.announce()
        elif is_new or self._next is not None:
            self._next = order
        elif attempt is not None and attempt.number == order.attempt:
            attempt.amend(order)
        self._wake.set()

    def _terminate(self) -> None:
        # No deadline of our own: the kubelet has one, and the operator may send a shorter.
        self._terminating = True
        self.leave(math.inf)
        self._server.announce()

    def _abandon(self) -> None:
        """Our parent wants us gone, or has itself gone, and then nobody else will end us."""
        asyncio.get_running_loop().remove_reader(0)
        self._patient = False
        self.leave(0)

    def leave(self, grace_seconds: float) -> None:
        self._leaving = True
        if self._attempt is not None:
            self._attempt.stop(grace_seconds)
        self._wake.set()

    def _forward(self, number: int) -> None:
        if self._attempt is not None:
            self._attempt.forward(number)

    def _reap(self) -> None:
        if self._attempt is not None:
            self._attempt.look()
        else:
            self._standbys.was_killed_for_memory(dict(processes.reap()))


def main(setup: str, command: Sequence[str]) -> int:
    async def run() -> int:
        return await Supervisor(Setup.from_json(setup), command).run()

    return asyncio.run(run())
