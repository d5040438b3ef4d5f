"""Which pool each slice is on, and when a job must give up nodes that it holds.

The backend's scheduler keeps slices apart. What it cannot prevent is a wait with no end: on a pool
that lacks a node, on a quota that is too small, or between two jobs that each hold part of what
both need.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Status
from spmdjob.decide.edits import with_recovery
from spmdjob.decide.world import Claim, Host, Instance, World

_MOST_AVOIDED = 16
# Longer than the scheduler's own back-off, so that the job that we make way for goes first.
_MAKE_WAY_SECONDS = 20


def is_outdated(instance: Instance, status: Status) -> bool:
    recovery = status.recovery
    listed = recovery.replace_all or instance.id.slice in recovery.replace_slices
    return listed and instance.wave < recovery.wave


def stays(instance: Instance, status: Status) -> bool:
    return instance.node is not None and not (
        instance.deleted or instance.finished or is_outdated(instance, status)
    )


def slice_pools(status: Status, world: World) -> dict[int, str]:
    """A slice has a pool for as long as it has an instance there that is staying."""
    if not world.has_pools:
        return {}
    return {
        host_id.slice: pool
        for host_id, host in world.hosts.items()
        if (pool := _pool_of(host)) is not None and stays(host.instance, status)
    }


def _pool_of(host: Host) -> str | None:
    """While its node cannot be read, an instance that was sent to a pool still says which."""
    if host.node.pool is None and host.instance.node is not None:
        return host.instance.scheduling.pool
    return host.node.pool


def remember(avoided: list[str], more: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*avoided, *more]))[-_MOST_AVOIDED:]


def avoid_pools(status: Status, world: World, slices: Collection[int]) -> Status:
    pools = {_pool_of(host) for i, host in world.hosts.items() if i.slice in slices}
    avoided = remember(status.recovery.avoided_pools, sorted(filter(None, pools)))
    return with_recovery(status, avoided_pools=avoided)


def losing_a_node(status: Status, world: World) -> list[int]:
    """Slices that must move, since a multi-host TPU pool goes down whole when it loses a node."""
    if not world.has_pools:
        return []
    losing = (host.instance for host in world.hosts.values() if host.loses_its_node(world.now))
    return sorted({instance.id.slice for instance in losing if not is_outdated(instance, status)})


def claim(job: SPMDJob, world: World) -> Claim | None:
    shape, capacity = world.shape, job.spec.capacity
    instances = world.instances
    if shape.elastic and count_whole(world, _is_hopeful) >= shape.sizes[0]:
        return None  # It has enough to run on, so it keeps nobody waiting in vain.
    hardware = shape.gpu or (shape.tpu and f"{shape.tpu.nodes.label} {shape.tpu.topology}")
    if instances and world.refusal and world.refusal.over_quota:
        wants, since = (
            f"quota in {job.metadata.namespace}",
            max(instance.created for instance in instances),
        )
    elif hardware and (placed := partly_placed_since(instances)):
        # Spot and flex-start nodes are kept apart from the rest.
        wants, since = f"{hardware} {capacity.spot} {capacity.flex_start}", placed
    else:
        return None
    seniority = (-instances[0].scheduling.priority, job.metadata.creation_timestamp or 0, job.uid)
    return Claim(
        f"{job.metadata.namespace}/{job.name}", wants, capacity.reservation, seniority, since
    )


def count_whole(world: World, test: Callable[[Instance], object]) -> int:
    """How many slices have all their instances, each passing the test."""
    passing = Counter(instance.id.slice for instance in world.instances if test(instance))
    return sum(count == world.shape.hosts_per_slice for count in passing.values())


def _is_hopeful(instance: Instance) -> bool:
    return not instance.scheduling.unplaceable


def _are_rivals(one: Claim, other: Claim) -> bool:
    reservations = {one.reservation, other.reservation} - {None}
    return one.wants == other.wants and len(reservations) < 2


def leave_lost_pools(status: Status, world: World) -> Status:
    if not (losing := losing_a_node(status, world)):
        return status
    why = f"slice {losing[0]} is losing a node, so it looks for another pool"
    slices = sorted({*losing, *status.recovery.replace_slices})
    moved = avoid_pools(status, world, losing)
    return with_recovery(moved, wave=status.recovery.wave + 1, replace_slices=slices, move=why)


def avoid_small_pools(status: Status, world: World, slices: Collection[int]) -> Status:
    avoiding = avoid_pools(status, world, slices)
    if avoiding.recovery.avoided_pools != status.recovery.avoided_pools:
        return avoiding
    # It had nowhere better to go. With every pool on the list, it would come back for ever.
    return avoid_pools(with_recovery(status, avoided_pools=[]), world, slices)


def move_if_stuck(job: SPMDJob, status: Status, world: World) -> Status:
    instances = world.instances
    if (moved := leave_lost_pools(status, world)) is not status:
        return moved
    if world.hosts_problem or any(one.deleted or is_outdated(one, status) for one in instances):
        return status
    next_wave = with_recovery(status, wave=status.recovery.wave + 1)
    overdue = world.now - world.placement_seconds

    by_slice: dict[int, list[Instance]] = {}
    for instance in instances if world.has_pools else ():
        by_slice.setdefault(instance.id.slice, []).append(instance)
    stuck = [i for i, own in by_slice.items() if (partly_placed_since(own) or world.now) < overdue]
    if stuck:
        why = f"slice {min(stuck)} does not fit on its node pool, so it looks for another"
        moved = avoid_small_pools(next_wave, world, stuck)
        return with_recovery(moved, replace_all=False, replace_slices=sorted(stuck), move=why)

    world = world.whole  # An island makes way with all the others, or not at all.
    own = claim(job, world) if instances else None
    if own is not None and own.since < overdue:
        for rival in world.claims:
            if _are_rivals(own, rival) and rival.seniority < own.seniority:
                why = f"making way for the job {rival.job}, which needs the same nodes or quota"
                not_before = world.now + _MAKE_WAY_SECONDS
                return with_recovery(next_wave, replace_all=True, not_before=not_before, move=why)
        if world.refusal and world.refusal.over_quota:
            # A job that could fit waits longer, so that those which make way for it go first.
            patience = 0 if world.refusal.never_fits else world.placement_seconds
            if own.since < overdue - patience:
                why = "the quota has no room for the whole job, so it gives back what it holds"
                return with_recovery(next_wave, replace_all=True, move=why)
    return status


def partly_placed_since(instances: Sequence[Instance]) -> float | None:
    placed = [
        instance.scheduling.placed or instance.created
        for instance in instances
        if instance.node and not instance.finished
    ]
    waiting = [instance.created for instance in instances if instance.scheduling.unplaceable]
    return max(*placed, *waiting) if placed and waiting else None
