"""Tells the hosts of a `run` order how to find each other, by the names that Services give them."""

from collections.abc import Callable
from dataclasses import replace

from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.wire import Order
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import FIRST_HOST, HostId
from spmdjob.decide.world import Instance, World
from spmdjob.pods import variables
from spmdjob.pods.dns import Dns


def addressed(job: SPMDJob, order: Order, world: World) -> Callable[[HostId], Order]:
    """Each host's order. Hosts share these objects, so that few need encoding."""
    if order.action != wire.RUN:
        return lambda host: order
    dns = Dns.of(job)

    def address_of(pod: Instance) -> dict[str, str]:
        return {dns.name(pod.id): pod.address} if pod.address else {}

    # A DNS cache may still hold the address that a replaced pod had.
    replaced: dict[int, dict[str, str]] = {}
    if world.shape.multi_host_tpu:
        for host_id, host in world.hosts.items():
            if host.instance.first_attempt > 0:
                replaced.setdefault(host_id.slice, {}).update(address_of(host.instance))
    first = world.hosts.get(FIRST_HOST)
    common = replace(
        order,
        coordinator=variables.coordinator(job.name, order.attempt),
        next_coordinator=variables.coordinator(job.name, order.attempt + 1),
        addresses=address_of(first.instance) if first else {},
    )
    by_slice = {slice_id: _sharing_out(common, more) for slice_id, more in replaced.items()}

    def order_for(host: HostId) -> Order:
        own = by_slice.get(host.slice)
        return own[host.host % len(own)] if own else common

    return order_for


def _sharing_out(order: Order, addresses: dict[str, str]) -> list[Order]:
    """Orders of a bounded size that between them hold all these addresses."""
    entries, most = sorted(addresses.items()), wire.MAX_NAMES
    shares = (dict(entries[start : start + most]) for start in range(0, len(entries), most))
    return [replace(order, addresses=order.addresses | share) for share in shares]
