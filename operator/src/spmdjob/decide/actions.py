"""What to do to the hosts, given a status. Only a status that has been stored may be acted on."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.wire import Order
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.api.status import Phase, Status
from spmdjob.decide.attempts import why_no_standby
from spmdjob.decide.capacity import placement, queueing, supply
from spmdjob.decide.capacity.holds import hold, why_slice_queued
from spmdjob.decide.failures.restarts import backing_off
from spmdjob.decide.islands import roster, steering
from spmdjob.decide.stages import elastic, starting, waiting
from spmdjob.decide.stages.running import stacks_request
from spmdjob.decide.world import Host, Instance, World

# Instances are made in batches, so that status stays current while a large job is created.
CREATE_BATCH = 256
# A node that is merely cut off may still be running its instance. It has this long to come back.
FORCE_DELETE_AFTER_SECONDS = 30
# How long a finished job's instances have to end by themselves.
_EXIT_SECONDS = 10
_NO_ORDER = Order(wire.NO_ATTEMPT, wire.STOP)


@dataclass(frozen=True)
class Actions:
    # For every supervisor. The backend adds the addresses at which hosts find each other.
    order: Order
    # In its place, for an island, or for a slice that takes no part in the attempt.
    slice_orders: Mapping[int, Order] = field(default_factory=dict)
    create: tuple[HostId, ...] = ()
    # How many instances are still to be made, these included.
    lacking: int = 0
    # The job has instances, or is about to, so whatever else they need must exist.
    supply: bool = False
    # The pool of each slice that has one, and the waiting instances that may now follow it there.
    pools: Mapping[int, str] = field(default_factory=dict)
    release: tuple[Instance, ...] = ()
    delete: tuple[Instance, ...] = ()
    force_delete: tuple[Instance, ...] = ()
    # Ended and kept, which frees their chips and keeps their logs.
    expire: tuple[Instance, ...] = ()
    queue: queueing.QueueAction | None = None
    # For the slices that have tickets of their own.
    slice_queues: Mapping[int, queueing.QueueAction] = field(default_factory=dict)
    # Nothing more will happen until someone changes the job, or it is time to delete it.
    at_rest: bool = False
    delete_job_at: float | None = None

    def order_of(self, slice_id: int) -> Order:
        return self.slice_orders.get(slice_id, self.order)

    @property
    def touch_hosts(self) -> bool:
        return bool(self.create or self.release or self.delete or self.force_delete or self.expire)


def actions_for(job: SPMDJob, status: Status, world: World) -> Actions:
    if status.phase.final:
        actions = _free_the_chips(status, world)
        if (ttl := job.spec.ttl_seconds_after_finished) is not None:
            actions = replace(actions, delete_job_at=(status.completion_time or 0) + ttl)
    elif status.islands:
        actions = _for_islands(job, status, world)
    else:
        actions = _for_gang(job, status, world)
    stuck = [host.instance for host in world.hosts.values() if _is_stuck(host, world.now)]
    delete = [instance for instance in actions.delete if not instance.deleted]
    with_queue = queueing.next_action(job, status, world)
    for_slices = queueing.next_slice_actions(job, status, world)
    queues = (world.queue, *world.slice_queues.values())
    unasked = any(queue and queue.problem and not queue.absent for queue in queues)
    at_rest = actions.at_rest and not (
        with_queue or for_slices or unasked or world.awaited or world.hosts_problem
    )
    return replace(
        actions,
        delete=tuple(delete),
        force_delete=tuple(stuck),
        queue=with_queue,
        slice_queues=for_slices,
        at_rest=at_rest,
    )


def _for_gang(job: SPMDJob, status: Status, world: World) -> Actions:
    if stop := status.recovery.stop:
        grace = round(stop.kill_at - stop.since, 1)
        order = Order(status.attempt, wire.STOP, grace_seconds=grace)
    elif starting.has_started(status):
        order = _run_order(job, status)
    else:
        return _prepare(job, status, world)
    if not status.members or not (spares := elastic.spares_of(status, world)).slices:
        return Actions(order, supply=True)
    waits, imports = _prepare(job, status, spares), _imports(job, status, world)
    idle = dict.fromkeys(spares.slices, replace(waits.order, imports=imports))
    return replace(waits, order=order, slice_orders=idle, supply=True)


def _imports(job: SPMDJob, status: Status, world: World) -> str:
    """With the first member's, a spare has a standby ready by the time that the job grows."""
    first = world.reports(status.attempt).get(HostId(min(status.members or [0]), 0))
    return first.imports if first and why_no_standby(job, status) is None else ""


def _for_islands(job: SPMDJob, status: Status, world: World) -> Actions:
    islands = steering.islands_of(status)
    if hold(job, status, world) and not roster.any_under_way(islands):
        # Their attempts differ, and an order for a later one would use up an island's next.
        return replace(_prepare(job, status, world), order=_NO_ORDER)
    current = roster.roster(status.recovery.roster or 0, islands)
    each = {i: _for_island(job, one, world.of([i])) for i, one in islands.items()}
    parts = sorted(each.values(), key=lambda part: part.lacking)
    return Actions(
        _NO_ORDER,
        {i: replace(part.order, roster=current) for i, part in each.items()},
        create=tuple(host for part in parts for host in part.create)[:CREATE_BATCH],
        lacking=sum(part.lacking for part in parts),
        supply=True,
        pools={i: pool for part in parts for i, pool in part.pools.items()},
        release=tuple(one for part in parts for one in part.release),
        delete=tuple(one for part in parts for one in part.delete),
    )


def _for_island(job: SPMDJob, island: Status, world: World) -> Actions:
    (slice_id,) = world.slices
    if island.phase.final:  # Its instances are kept for their logs, unless their quota is wanted.
        evicted = world.instances if why_slice_queued(world, slice_id) else ()
        return Actions(Order(island.attempt, wire.STOP), delete=tuple(evicted))
    actions = _for_gang(job, island, world)
    return actions if slice_id < world.shape.slices else replace(actions, create=())


def _run_order(job: SPMDJob, status: Status) -> Order:
    return Order(
        status.attempt,
        wire.RUN,
        step_pattern=job.spec.progress.step_pattern or "",
        stacks_request=stacks_request(status),
        start_seconds=job.spec.progress.first_step_timeout_seconds,
        standby=why_no_standby(job, status) is None,
        distrust_snapshots=status.recovery.distrusted_after is not None,
        members=tuple(status.members or ()),
    )


def _is_stuck(host: Host, now: float) -> bool:
    """Only its node can confirm a deletion, so an instance on a dead node would stay for ever."""
    since = host.node.unready_since
    return host.instance.deleted and since is not None and now - since > FORCE_DELETE_AFTER_SECONDS


def _prepare(job: SPMDJob, status: Status, world: World) -> Actions:
    order = Order(status.attempt - 1, wire.STOP)
    if hold(job, status, world.whole):
        at_rest = status.phase is Phase.SUSPENDED and not world.hosts
        return Actions(order, delete=tuple(world.instances), at_rest=at_rest)
    given_back: tuple[Instance, ...] = ()
    if barred := supply.why_barred(status, world):
        given_back = tuple(world.of(barred).instances)
        world = world.of(set(world.slices) - set(barred))
    doomed = waiting.to_replace(status, world)
    pools = placement.slice_pools(status, world)
    # A slice that is moving waits for its old instances to go, or they would draw the new back.
    moving = {instance.id.slice for instance in doomed if placement.is_outdated(instance, status)}
    moving = moving if world.has_pools else set()
    # The queue says which nodes an instance is for, and the other instances say which pool.
    unknown = world.queue_problem or world.hosts_problem
    paused = world.cooling_off or backing_off(status, world) or unknown
    # Nor is it known whether a slice has its quota, while its own ticket cannot be read.
    moving |= {slice_id for slice_id, queue in world.slice_queues.items() if queue.problem}
    missing = () if paused else (i for i in _missing(world) if i.slice not in moving)
    ready = [one for one in world.instances if one.scheduling.awaits_pool and one.id.slice in pools]
    staying = [one for one in ready if not placement.is_outdated(one, status)]
    return Actions(
        order,
        create=tuple(i for i in itertools.islice(missing, CREATE_BATCH) if i not in world.awaited),
        lacking=world.hosts_wanted - len(world.hosts) - len(world.awaited) + len(doomed),
        supply=True,
        pools=pools,
        release=tuple(staying[:CREATE_BATCH]),
        delete=(*doomed, *given_back),
    )


def _missing(world: World) -> Iterable[HostId]:
    """An elastic job first completes the slices that it has begun."""
    if not world.shape.elastic:
        return world.missing()
    present = Counter(host.slice for host in (*world.hosts, *world.awaited))
    return sorted(world.missing(), key=lambda host: -present[host.slice])


def _free_the_chips(status: Status, world: World) -> Actions:
    holding = [host for host in world.hosts.values() if not host.instance.finished]
    # An instance that never started has no logs to keep, and one on a lost node none to read.
    useless = [
        host.instance
        for host in holding
        if not (host.instance.running or host.instance.ending or host.report)
        or host.node_lost(world.now)
    ]
    # Held by a sidecar, or by a supervisor that cannot be reached.
    overdue = world.now > (status.completion_time or 0) + _EXIT_SECONDS
    late = [host.instance for host in holding] if overdue else []
    return Actions(
        Order(status.attempt, wire.EXIT),
        delete=tuple(useless),
        expire=tuple(one for one in late if not (one.expired or one.deleted)),
        at_rest=not holding,
    )
