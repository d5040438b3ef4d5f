"""Where a process listens on a machine that is told how others reach it, as one is over ssh.

A pod has one address, and its name leads to it. A machine may have several, Debian gives its name
127.0.1.1, and the address that others use may be a router's, which forwards to it.
"""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import struct
import sys
from collections.abc import Collection, Iterator, Mapping

# For the other hosts of its own world, and for other islands.
OF_THE_HOST, OF_THE_ISLAND = "SPMD_HOST_ADDRESS", "SPMD_ISLAND_ADDRESS"
_SIOCGIFADDR = 0x8915


def on_an_interface(address: str) -> str | None:
    """As a number, if a listener that is bound to it here is the one that others reach."""
    with contextlib.suppress(OSError):
        family, kind, _, _, found = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        number = str(found[0])
        if number == address or not ipaddress.ip_address(number).is_loopback:
            with socket.socket(family, kind) as probe:
                probe.bind(found)
            return number
    return None


def listen(addresses: Collection[str], port: int, backlog: int | None = None) -> socket.socket:
    """For those who dial any of `addresses`. On one interface only, if that is known to do."""
    first, *others = {on_an_interface(address) for address in addresses}
    if first and not others:
        family, _, _, _, found = socket.getaddrinfo(first, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(found, family=family, backlog=backlog)
    return listen_everywhere(port, backlog)


def listen_everywhere(port: int, backlog: int | None = None) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=backlog, dualstack_ipv6=both)


def for_gloo(env: Mapping[str, str]) -> str | None:
    """Gloo tells its peers the very address that it has bound. None leaves the choice to it."""
    if not (stated := env.get(OF_THE_HOST)):
        return None
    if (number := on_an_interface(stated)) is None:
        print(
            f"spmdjob: other hosts reach this one at {stated}, which is on none of its interfaces, "
            "so collectives on the CPU may fail to connect; state its address on a network that "
            "the hosts share, as in --ssh vm1=10.0.0.5, or make each host an island",
            file=sys.stderr,
        )
    return number


def interface_with(number: str) -> str | None:
    """The name of the interface, on Linux. PyTorch's Gloo can be given nothing else."""
    wanted = ipaddress.ip_address(number)
    return next((name for name, own in interfaces() if ipaddress.ip_address(own) == wanted), None)


def interfaces() -> Iterator[tuple[str, str]]:
    """Each one's name with an address of it, on Linux. Those of IPv4 come first."""
    if sys.platform != "linux":
        return
    import fcntl

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no IPv4 address.
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                yield name, socket.inet_ntoa(answer[20:24])
    with contextlib.suppress(OSError), open("/proc/net/if_inet6") as table:
        for row in map(str.split, table):
            yield row[-1], socket.inet_ntop(socket.AF_INET6, bytes.fromhex(row[0]))
