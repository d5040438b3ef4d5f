"""What to do to the hosts, given a status. Only a status that has been stored may be acted on."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from spmd_supervisor import wire
from spmd_supervisor.wire import Order
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import FIRST_HOST, HostId
from spmdjob.api.status import Phase, Status
from spmdjob.gang import barrier, launching, placement, queueing, variables
from spmdjob.gang.holds import hold
from spmdjob.gang.running import stacks_request
from spmdjob.gang.waiting import backing_off
from spmdjob.gang.world import Host, Pod, World

# Pods are made in batches, so that status stays current while a large job is being created.
CREATE_BATCH = 256
# A pod on a node that is merely cut off may still be running. It is given this long to come back.
FORCE_DELETE_AFTER_SECONDS = 30
# How long a finished job's pods have to end by themselves.
_EXIT_SECONDS = 10


@dataclass(frozen=True)
class Actions:
    # For every supervisor, but those whose slice has orders of its own, dealt out among its hosts.
    order: Order
    slice_orders: Mapping[int, Sequence[Order]] = field(default_factory=dict)
    create: tuple[HostId, ...] = ()
    # The pool of each slice that has one, and the gated pods that may now follow it there.
    pools: Mapping[int, str] = field(default_factory=dict)
    release: tuple[Pod, ...] = ()
    delete: tuple[Pod, ...] = ()
    force_delete: tuple[Pod, ...] = ()
    # Ended by the kubelet and kept, which frees their chips and keeps their logs.
    expire: tuple[Pod, ...] = ()
    queue: queueing.Step | None = None
    # Nothing more will happen until someone changes the job, or it is time to delete it.
    at_rest: bool = False
    delete_job_at: float | None = None

    def order_for(self, host: HostId) -> Order:
        own = self.slice_orders.get(host.slice)
        return own[host.host % len(own)] if own else self.order

    @property
    def touch_pods(self) -> bool:
        return bool(self.create or self.release or self.delete or self.force_delete or self.expire)


def actions_for(job: SPMDJob, status: Status, world: World) -> Actions:
    if status.phase.final:
        actions = _free_the_chips(status, world)
        if (ttl := job.spec.ttl_seconds_after_finished) is not None:
            actions = replace(actions, delete_job_at=(status.completion_time or 0) + ttl)
    elif stop := status.recovery.stop:
        grace = round(stop.kill_at - stop.since, 1)
        actions = Actions(Order(status.attempt, wire.STOP, grace_seconds=grace))
    elif launching.is_launched(status):
        actions = _run(job, status, world)
    else:
        actions = _prepare(job, status, world)
    stuck = [host.pod for host in world.hosts.values() if _is_stuck(host, world.now)]
    delete = [pod for pod in actions.delete if not pod.deleted]
    step = queueing.next_step(job, status, world)
    unasked = world.queue is not None and world.queue.problem and not world.queue.absent
    at_rest = actions.at_rest and step is None and not unasked
    return replace(
        actions, delete=tuple(delete), force_delete=tuple(stuck), queue=step, at_rest=at_rest
    )


def _is_stuck(host: Host, now: float) -> bool:
    """Only a kubelet can confirm a deletion, so a pod on a dead node would stay for ever."""
    since = host.node.unready_since
    return host.pod.deleted and since is not None and now - since > FORCE_DELETE_AFTER_SECONDS


def _prepare(job: SPMDJob, status: Status, world: World) -> Actions:
    order = Order(status.attempt - 1, wire.STOP)
    if hold(job, status, world):
        pods = tuple(host.pod for host in world.hosts.values())
        return Actions(order, delete=pods, at_rest=status.phase is Phase.SUSPENDED and not pods)
    doomed = barrier.pods_to_replace(status, world)
    pools = placement.slice_pools(status, world)
    gated = [h.pod for h in world.hosts.values() if h.pod.gated and h.pod.id.slice in pools]
    # A slice that is moving waits for its old pods to go, since they would draw the new ones back.
    moving = {pod.id.slice for pod in doomed if placement.is_outdated(pod, status)}
    moving = moving if world.shape.multi_host_tpu else set()
    missing = () if backing_off(status, world) else world.missing()
    return Actions(
        order,
        create=tuple(itertools.islice((i for i in missing if i.slice not in moving), CREATE_BATCH)),
        pools=pools,
        release=tuple(pod for pod in gated if not placement.is_outdated(pod, status))[
            :CREATE_BATCH
        ],
        delete=tuple(doomed),
    )


def _run(job: SPMDJob, status: Status, world: World) -> Actions:
    def address_of(pod: Pod) -> dict[str, str]:
        return {pod.id.dns_name(job.name): pod.address} if pod.address else {}

    # A DNS cache may still hold the address that a replaced pod had.
    replaced: dict[int, dict[str, str]] = {}
    if world.shape.multi_host_tpu:
        for host in world.hosts.values():
            if host.pod.first_attempt > 0:
                replaced.setdefault(host.pod.id.slice, {}).update(address_of(host.pod))
    first = world.hosts.get(FIRST_HOST)
    order = Order(
        status.attempt,
        wire.RUN,
        coordinator=variables.coordinator(job.name, status.attempt),
        addresses=address_of(first.pod) if first else {},
        step_pattern=job.spec.progress.step_pattern or "",
        stacks_request=stacks_request(status),
    )
    return Actions(order, {i: _sharing_out(order, more) for i, more in replaced.items()})


def _sharing_out(order: Order, addresses: dict[str, str]) -> list[Order]:
    """Orders of a bounded size that between them hold all these addresses."""
    entries, most = sorted(addresses.items()), wire.MAX_NAMES
    shares = (dict(entries[start : start + most]) for start in range(0, len(entries), most))
    return [replace(order, addresses=order.addresses | share) for share in shares]


def _free_the_chips(status: Status, world: World) -> Actions:
    holding = [host for host in world.hosts.values() if not host.pod.finished]
    # A pod that never started has no logs to keep, and one on a lost node none to read.
    useless = [
        host.pod
        for host in holding
        if not (host.pod.running or host.pod.ending or host.report) or host.node_lost(world.now)
    ]
    # Held by a sidecar, or by a supervisor that cannot be reached.
    overdue = world.now > (status.completion_time or 0) + _EXIT_SECONDS
    expire = [
        host.pod for host in holding if overdue and not (host.pod.expired or host.pod.deleted)
    ]
    return Actions(
        Order(status.attempt, wire.EXIT),
        delete=tuple(useless),
        expire=tuple(expire),
        at_rest=not holding,
    )
