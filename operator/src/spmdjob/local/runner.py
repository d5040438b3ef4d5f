"""The operator's loop, over child processes: read, decide, keep the status, act."""

import asyncio
import contextlib
import os
import random
import secrets
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import replace

from spmd_supervisor import wire
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId, Shape
from spmdjob.api.status import Status
from spmdjob.gang.actions import Actions
from spmdjob.gang.decide import decide, report_seconds
from spmdjob.gang.events import Event
from spmdjob.gang.world import World
from spmdjob.link import Links
from spmdjob.local.host import LOOPBACK, LocalHost, Reader
from spmdjob.local.plan import host_setup

_LOOK_SECONDS = 0.1
# Below the range from which outgoing connections take ports, so that none takes ours meanwhile.
_COORDINATOR_PORTS = range(20000, 32000)


class Runner:
    def __init__(
        self, job: SPMDJob, shape: Shape, read_output: Reader, tell: Callable[[Event], None]
    ) -> None:
        """Raises CannotRunLocally, before anything is started."""
        self._job, self._shape, self._read_output, self._tell = job, shape, read_output, tell
        self._setups = {host: host_setup(job, shape, host, os.environ) for host in shape.host_ids()}
        self._secret = secrets.token_hex(32)
        self._hosts: dict[HostId, LocalHost] = {}
        self._coordinators: dict[int, str] = {}
        self._wake = asyncio.Event()
        self.timed_out = False

    async def run(self, timeout: float | None = None) -> SPMDJob:
        """The job as it ended. An interrupted one is suspended, and so has had time to save."""
        if timeout is not None:
            asyncio.get_running_loop().call_later(timeout, self._time_out)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self._interrupt)
        links = Links(self._secret, report_seconds(self._shape.hosts), self._wake.set)
        with contextlib.closing(links):
            while True:
                self._wake.clear()
                world = self._observe(links)
                decision = decide(self._job, world)
                if decision.status is not None:
                    self._job = self._job.model_copy(update={"status": decision.status})
                links.send(Actions(self._on_loopback(decision.actions.order)).order_for)
                self._act(decision.actions, world)
                for event in decision.events:
                    self._tell(event)
                if decision.actions.at_rest:
                    return self._job
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), _LOOK_SECONDS)

    def _observe(self, links: Links) -> World:
        pods = [(pod, host.port) for host in self._hosts.values() if (pod := host.pod())]
        # Nothing can be preempted here, so there is no word of that to wait for.
        return World(time.time(), self._shape, links.hosts(pods), evidence_seconds=0)

    def _act(self, actions: Actions, world: World) -> None:
        for pod in actions.delete:
            self._hosts[pod.id].end(delete=True)
        for pod in actions.expire:
            # One that still answers is only waiting for its output to be read.
            if self._job.spec.suspend or not world.hosts[pod.id].connected:
                self._hosts[pod.id].end(delete=False)
        for host in actions.create:
            self._hosts[host] = LocalHost(
                host,
                self._job.status or Status(),
                self._setups[host],
                self._job.spec.command,
                self._secret,
                self._read_output,
            )
            self._wake.set()

    def _on_loopback(self, order: wire.Order) -> wire.Order:
        if order.action != wire.RUN:
            return order
        if order.attempt not in self._coordinators:
            self._coordinators = {order.attempt: f"{LOOPBACK}:{_free_port()}"}
        return replace(order, coordinator=self._coordinators[order.attempt], addresses={})

    def _time_out(self) -> None:
        if not self._job.spec.suspend:
            self.timed_out = True
            self._interrupt()

    def _interrupt(self) -> None:
        if self._job.spec.suspend:  # The second time, nobody waits.
            for host in self._hosts.values():
                host.end(delete=True)
        spec = self._job.spec.model_copy(update={"suspend": True})
        self._job = self._job.model_copy(update={"spec": spec})
        self._wake.set()


def _free_port() -> int:
    for port in random.sample(_COORDINATOR_PORTS, 100):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind((LOOPBACK, port))
            return port
    raise OSError(f"no free port on {LOOPBACK} in {_COORDINATOR_PORTS}")
