"""Where a process listens, what it tells other islands to dial, and where it finds its captain.

A pod has one address, so all three follow from its island's door. A machine that is reached over
ssh is told its addresses. Its door may be on a router, which the island itself cannot always reach.
"""

from __future__ import annotations

import socket
from collections.abc import Mapping
from dataclasses import dataclass

from spmd_supervisor.joining import addresses

_BACKLOG = 1024


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True)
class Place:
    door: str
    has_door: bool
    # The door, as the island's own processes reach it.
    captain: str
    # Where it is dialled, first by other islands. Empty if the launcher has not said.
    stated: tuple[str, ...] = ()

    @classmethod
    def of(cls, environ: Mapping[str, str], door: str, *, has_door: bool) -> Place:
        if not (outer := environ.get(addresses.OF_THE_ISLAND)):
            return cls(door, has_door, door)
        first_host, _ = split_address(environ["SPMD_COORDINATOR"])
        has_crew = has_door and environ.get("SPMD_NUM_PROCESSES", "1") != "1"
        stated = (outer, first_host) if has_crew else (outer,)
        return cls(door, has_door, _with_port(first_host, split_address(door)[1]), stated)

    def __str__(self) -> str:
        if self.has_door:
            return f"at {self.door}"
        return f"on the interface that leads to {self.stated[0] if self.stated else self.door}"

    def listen(self) -> socket.socket:
        """At the door, or else at any port."""
        if self.stated:
            port = split_address(self.door)[1] if self.has_door else 0
            listener = addresses.listen(self.stated, port, _BACKLOG)
        else:
            listener = self._listen_by_the_door()
        listener.settimeout(None)
        return listener

    def address_of(self, listener: socket.socket) -> str:
        bound, port = listener.getsockname()[:2]
        return _with_port(self.stated[0] if self.stated else bound, port)

    def _listen_by_the_door(self) -> socket.socket:
        answers = socket.getaddrinfo(*split_address(self.door), type=socket.SOCK_STREAM)
        family, _, _, _, address = answers[0]
        if not self.has_door:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)  # It sends nothing.
                address = (probe.getsockname()[0], 0)
        return socket.create_server(address, family=family, backlog=_BACKLOG)
