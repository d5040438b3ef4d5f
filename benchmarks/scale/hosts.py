"""Simulated supervisors: the real protocol, with no process behind it.

One listener stands for all, and tells them apart by the address that was dialled. They do as little
as they can, since their time counts in the baseline too, and would flatter the ratio.
"""

import asyncio
import contextlib
import functools
import ipaddress
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Callable

from spmd_supervisor.protocol import wire

# A part of the pods' range that no node has.
ADDRESSES = ipaddress.ip_network("10.244.128.0/17")
_TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 7, in step\n' * 20
_PEER_ERROR = "XlaRuntimeError: Gloo all-reduce failed: Connection closed by peer"


@functools.lru_cache(4096)
def _report(attempt: int, state: str, step: int | None, ending: wire.Failure | bool) -> bytes:
    """The ending is a failure, or whether the command has succeeded."""
    progress = {"step": step, "source": wire.RUNTIME, "advanced": True} if step is not None else {}
    outcome = {"failure" if isinstance(ending, wire.Failure) else "succeeded": ending}
    return wire.encode(wire.Report(attempt, state, **progress, **outcome))


@functools.lru_cache(4096)
def _order(line: bytes) -> wire.Order:
    return wire.decode(wire.Order, line)


class Fleet:
    """One job's hosts, which do as the benchmark says."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.hosts: list[Host] = []
        # The newest attempt that every host has been ordered to run, and when the last one was.
        self.attempt, self.ordered_at = wire.NO_ATTEMPT, 0.0
        self.peers_failure: wire.Failure | bool = False
        self.reports = 0
        self._ordered = 0
        self._steps_from: tuple[int, float] | None = None

    @property
    def step(self) -> int | None:
        """One a second."""
        if self._steps_from is None:
            return None
        first, began = self._steps_from
        return first + int(time.monotonic() - began)

    def was_ordered_to_run(self, attempt: int) -> None:
        self._ordered += 1
        if self._ordered == self.size:
            self.attempt, self.ordered_at, self._ordered = attempt, time.monotonic(), 0
            self._steps_from = None

    def train(self, first_step: int) -> None:
        self._steps_from = first_step, time.monotonic()
        for host in self.hosts:
            host.announce()

    def fail(self, *, peers_follow: bool = False) -> float:
        """Returns the time of the report. Peers that follow have failed when the stop comes."""
        failure = wire.Failure(
            wire.EXCEPTION, time.time(), 1, "ValueError: bad row", _TRACEBACK, False
        )
        lost = wire.Failure(wire.EXCEPTION, time.time(), 1, _PEER_ERROR, _TRACEBACK, True)
        self.peers_failure = peers_follow and lost
        culprit = self.hosts[len(self.hosts) // 2]
        culprit.ending, began = failure, time.monotonic()
        culprit.announce()
        return began

    def finish(self) -> None:
        for host in self.hosts:
            host.ending = True
            host.enter(wire.IDLE)


class Host:
    def __init__(
        self, fleet: Fleet, address: str, credentials: wire.Credentials, on_exit: Callable[[], None]
    ) -> None:
        self.address, self.credentials = address, credentials
        self._fleet, self._on_exit = fleet, on_exit
        self._attempt, self._state = wire.NO_ATTEMPT, wire.IDLE
        self.ending: wire.Failure | bool = False
        self.operators: list[asyncio.Transport] = []

    def announce(self) -> None:
        step = self._fleet.step if self._attempt == self._fleet.attempt else None
        for transport in self.operators:
            self._fleet.reports += 1
            transport.write(_report(self._attempt, self._state, step, self.ending))

    def enter(self, state: str) -> None:
        self._state = state
        self.announce()

    def obey(self, order: wire.Order) -> None:
        if order.action == wire.EXIT:
            self._on_exit()
        elif order.action == wire.RUN and order.attempt > self._attempt:
            self._attempt, self._state, self.ending = order.attempt, wire.RUNNING, False
            self._fleet.was_ordered_to_run(order.attempt)
        elif order.action == wire.STOP and self._state == wire.RUNNING:
            self.ending = self.ending or self._fleet.peers_failure
            self.enter(wire.STOPPING)
            asyncio.get_running_loop().call_soon(self.enter, wire.IDLE)


class Hosts:
    def __init__(self) -> None:
        self._addresses = itertools.cycle(map(str, ADDRESSES.hosts()))
        self.by_address: dict[str, Host] = {}

    def add(self, fleet: Fleet, credentials: wire.Credentials, on_exit: Callable[[], None]) -> Host:
        host = Host(fleet, next(self._addresses), credentials, on_exit)
        self.by_address[host.address] = host
        fleet.hosts.append(host)
        return host

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        serve = asyncio.get_running_loop().create_server
        with contextlib.closing(
            await serve(lambda: _Connection(self), "0.0.0.0", wire.PORT, backlog=4096)
        ):
            yield


class _Connection(asyncio.BufferedProtocol):
    _buffer = bytearray(2**16)

    def __init__(self, hosts: Hosts) -> None:
        self._hosts, self._nonce, self._unfinished = hosts, secrets.token_hex(16), b""
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._host = self._hosts.by_address[transport.get_extra_info("sockname")[0]]
        transport.write(wire.encode(wire.Challenge([wire.VERSION], self._nonce)))

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        *lines, self._unfinished = (self._unfinished + self._buffer[:nbytes]).split(b"\n")
        for line in lines:
            if self._timer is None:
                self._greet(wire.decode(wire.Answer, line))
            else:
                self._host.obey(_order(line))

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._host.operators.remove(self._transport)

    def _greet(self, answer: wire.Answer) -> None:
        credentials = self._host.credentials
        credentials.verify(answer, self._nonce)
        proof = credentials.prove(wire.Welcome, answer.nonce)
        self._transport.write(wire.encode(wire.Welcome(proof)))
        self._host.operators.append(self._transport)
        self._keep_reporting(answer.report_seconds)

    def _keep_reporting(self, seconds: float) -> None:
        self._host.announce()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._keep_reporting, seconds)
