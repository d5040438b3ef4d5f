"""Which hosts must reach which, on what ports, and what a trial of that has shown. No I/O.

Trying every pair would take the square of the job's size. So each host is tried by all who dial
it as their coordinator or opposite number, and otherwise by its neighbour in a ring.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from spmd_supervisor.host.probes import ANY_PORT, REACHED
from spmdjob.api.shape import TPU_PORT, Shape
from spmdjob.pods.variables import MEGASCALE_PORT
from spmdjob.ssh import plan

# Of an elastic job's slices that may come to be the first.
_MOST_LEADERS = 8


class Route(NamedTuple):
    """Hosts are given by their index in the job."""

    source: int
    target: int
    port: int
    # Between islands, where a host may have another address.
    far: bool = False
    # Only copies of snapshots take it.
    optional: bool = False


# What came of each route to one host, at one of its addresses.
Outcomes = Mapping[Route, str]


def routes(shape: Shape, ports: Sequence[int]) -> list[Route]:
    size = shape.mesh_hosts
    worlds = [range(first, first + size) for first in range(0, shape.hosts, size)]
    near = (route for world in worlds if size > 1 for route in _within(shape, world, ports))
    return list(dict.fromkeys([*near, *_between(shape, worlds, ports)]))


def _within(shape: Shape, world: range, ports: Sequence[int]) -> Iterator[Route]:
    each = shape.hosts_per_slice
    may_lead = 1 if shape.islands else min(shape.slices - shape.sizes[0] + 1, _MOST_LEADERS)
    for leader in world[::each][:may_lead]:
        for port in plan.coordinator_ports(shape, ports):
            yield from (Route(source, leader, port) for source in world if source >= leader)
    for place, target in enumerate(world):
        yield Route(world[place - 1], target, ANY_PORT, optional=shape.tpu is not None)
        if shape.multi_host_tpu:
            yield Route(target - target % each + (target - 1) % each, target, TPU_PORT)
        if shape.tpu and shape.mesh_slices > 1:
            yield Route(world[place - each], target, MEGASCALE_PORT)


def _between(shape: Shape, worlds: Sequence[range], ports: Sequence[int]) -> Iterator[Route]:
    for one in worlds:
        for other in (world for world in worlds if world != one):
            yield from (Route(one[0], other[0], port, True) for port in plan.door_ports(ports))
            # Every process but the captain listens at a port of its own choice.
            pairs = list(zip(one, other, strict=True))[0 if shape.processes_per_host > 1 else 1 :]
            yield from (Route(source, target, ANY_PORT, True) for source, target in pairs)


def ports_to_hold(shape: Shape, index: int, ports: Sequence[int], all: Sequence[Route]) -> set[int]:
    """A host that is a world by itself has a coordinator too, which must find its port free."""
    leads = index % shape.mesh_hosts == 0
    return {*(route.port for route in all if route.target == index), *(ports if leads else ())}


def blocked(outcomes: Outcomes, *, optional: bool = False) -> list[Route]:
    return [r for r, outcome in outcomes.items() if outcome != REACHED and r.optional == optional]


def best(tried: Mapping[str, Outcomes]) -> str:
    """The first of the addresses at which the fewest routes are blocked."""
    return min(tried, key=lambda address: len(blocked(tried[address])))


def explain(tried: Mapping[str, Outcomes], names: Sequence[str], chosen: Sequence[int]) -> str:
    """For a host that cannot be reached on all its routes. `chosen` are the ports of --ports."""
    outcomes = tried[address := best(tried)]
    closed = blocked(outcomes)
    sources = ", ".join(names[i] for i in sorted({route.source for route in closed}))
    needed = {route.port for route in closed}
    if not any(outcomes[r] == REACHED for r in outcomes if r.source != r.target):
        return (
            f"{sources} cannot reach it on {_ports(needed)} at {' or '.join(tried)}; give an "
            f"address that works, as in {names[closed[0].target]}=ADDRESS, or open the firewall"
        )
    fix = "allow that in the firewall"
    if needed <= set(chosen):
        still_open = sorted({route.port for route in outcomes} & set(chosen) - needed)
        fix += ", or choose open ports with --ports"
        fix += f" {','.join(map(str, still_open))}" if still_open and not closed[0].far else ""
    return f"{sources} cannot reach it on {_ports(needed)} at {address}; {fix}"


def _ports(ports: set[int]) -> str:
    fixed = sorted(ports - {ANY_PORT})
    words = [f"TCP port{'s' * (len(fixed) > 1)} {', '.join(map(str, fixed))}"] * bool(fixed)
    free = ["the TCP ports that processes choose freely (32768-60999)"] * (ANY_PORT in ports)
    return " and ".join(words + free)
