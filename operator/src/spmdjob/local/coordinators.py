"""Chooses each attempt's port on this machine, one attempt ahead, for the standbys' sake."""

import random
import socket
from dataclasses import replace

from spmd_supervisor.protocol.wire import Order
from spmdjob.local.host import LOOPBACK

# Below the range from which outgoing connections take ports, so that none takes ours meanwhile.
_PORTS = range(20000, 32000)


class Coordinators:
    def __init__(self) -> None:
        self._attempt: int | None = None
        self._port = self._next_port = 0

    def addressed(self, order: Order) -> Order:
        if order.attempt != self._attempt:
            self._attempt = order.attempt
            # Nothing has held the port that was foretold, so another program may have it by now.
            is_free = self._next_port and _is_free(self._next_port)
            self._port = self._next_port if is_free else _free_port(other_than=self._port)
            self._next_port = _free_port(other_than=self._port)
        return replace(
            order,
            coordinator=f"{LOOPBACK}:{self._port}",
            next_coordinator=f"{LOOPBACK}:{self._next_port}",
        )


def _free_port(other_than: int) -> int:
    for port in random.sample(_PORTS, 100):
        if port != other_than and _is_free(port):
            return port
    raise OSError(f"no free port on {LOOPBACK} in {_PORTS}")


def _is_free(port: int) -> bool:
    try:
        with socket.socket() as probe:
            probe.bind((LOOPBACK, port))
    except OSError:
        return False
    return True
