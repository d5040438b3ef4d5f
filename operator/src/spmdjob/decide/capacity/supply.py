"""The slices of an elastic job that are not running: which are whole, and which must let go.

Part of a slice is of no use to the job, and keeps chips from others. Only a scheduler can say
whether the rest would fit, so a slice tries, gives back what it got, and rests before it tries
again.
"""

from collections.abc import Collection, Mapping

from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.api.status import FailureKind, SliceNote, Status
from spmdjob.decide.capacity import placement
from spmdjob.decide.capacity.holds import QUEUED, why_slice_queued
from spmdjob.decide.edits import with_recovery
from spmdjob.decide.world import Host, World, name_slices

RESTING = "WaitingForWholeSlice"
# Long enough for the scheduler to try each instance again.
_PART_SECONDS = 10
# For an instance that has its node and is kept from starting, as by an image that cannot be pulled.
_STUCK_SECONDS = 600
# An autoscaler removes a node that has been empty for ten minutes, so a rest is well under that.
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 10, 240
# A slice that lasts this long as a member was not flapping.
_TENURE_SECONDS = 600
_FLAPPING = 2
_SILENT_SECONDS = 15
_SHORTEST_PROBATION_SECONDS, _LONGEST_PROBATION_SECONDS = 5, 3600

Notes = Mapping[int, SliceNote]


def notes(status: Status) -> dict[int, SliceNote]:
    return {note.slice: note for note in status.recovery.slice_notes or ()}


def _with_notes(status: Status, changed: Collection[SliceNote]) -> Status:
    merged = notes(status) | {note.slice: note for note in changed}
    return with_recovery(status, slice_notes=[merged[number] for number in sorted(merged)])


def is_flapping(note: SliceNote) -> bool:
    return note.flaps >= _FLAPPING and note.joined is None


def is_steady(job: SPMDJob, note: SliceNote, now: float) -> bool:
    """Whether it has been whole for long enough to be worth a restart."""
    return note.whole_since is not None and now >= note.whole_since + probation(job, note)


def probation(job: SPMDJob, note: SliceNote) -> int:
    usual = job.spec.restart.shrink_after_seconds
    if note.flaps < _FLAPPING:
        return usual
    longer = max(usual, _SHORTEST_PROBATION_SECONDS) << 2 * min(note.flaps - 1, 10)
    return max(usual, min(longer, _LONGEST_PROBATION_SECONDS))


def why_barred(status: Status, world: World) -> dict[int, tuple[str, str]]:
    """The slices that may have no instances just now, each with a reason and a message."""
    barred, known = {}, notes(status)
    for slice_id in world.slices if world.shape.elastic else ():
        if why := why_slice_queued(world, slice_id):
            barred[slice_id] = QUEUED, why
        elif slice_id in known and world.now < (known[slice_id].rests_until or 0):
            name = name_slices(world.shape, [slice_id])
            barred[slice_id] = RESTING, f"{name} could not get all its hosts, and tries again soon"
    return barred


def joined(status: Status, slices: Collection[int], now: float) -> Status:
    known = notes(status)
    joining = (known[slice_id] for slice_id in slices)
    changed = [note.model_copy(update={"joined": note.joined or now}) for note in joining]
    return _with_notes(status, changed)


def started(status: Status, members: Collection[int], now: float) -> Status:
    """Members are no longer idle, and a slice that was left out is no longer one."""
    known = notes(joined(status, members, now)).values()
    cleared = ((note, "whole_since" if note.slice in members else "joined") for note in known)
    return _with_notes(status, [note.model_copy(update={name: None}) for note, name in cleared])


def tend(job: SPMDJob, status: Status, world: World, doomed: Collection[HostId]) -> Status:
    """`world` has the slices that are not running, and `doomed` the hosts being replaced."""
    known, barred = notes(status), why_barred(status, world)
    changed, giving_back = [], []
    for slice_id in world.slices:
        own, note = world.of([slice_id]), known.get(slice_id) or SliceNote(slice=slice_id)
        is_whole = slice_id not in barred and _is_whole(own, note, doomed)
        if note.joined is not None and _was_lost(status, own, is_whole=is_whole):
            is_soon = world.now < note.joined + max(_TENURE_SECONDS, 2 * probation(job, note))
            note = note.model_copy(update={"joined": None, "flaps": note.flaps * is_soon + 1})
        update: dict[str, float | None] = {"whole_since": None}
        if is_whole:
            since = note.whole_since or world.now
            update = {"whole_since": since, "misfits": 0, "rests_until": None}
        elif world.shape.elastic and slice_id not in barred and _must_let_go(job, status, own):
            rest = min(_FIRST_REST_SECONDS << min(note.misfits, 10), _LONGEST_REST_SECONDS)
            update |= {"misfits": note.misfits + 1, "rests_until": world.now + rest}
            giving_back.append(slice_id)
        changed.append(note.model_copy(update=update))
    if giving_back and world.has_pools:
        status = placement.avoid_small_pools(status, world, giving_back)
    return _with_notes(status, changed)


def _is_whole(world: World, note: SliceNote, doomed: Collection[HostId]) -> bool:
    """A short silence does not set its clock back. Every host is silent to a new operator."""

    def is_up(host: Host) -> bool:
        was_up = host.instance.running and host.instance.created <= (note.whole_since or 0)
        return host.connected or (was_up and host.silent_for(world.now) < _SILENT_SECONDS)

    if (world.refusal and world.refusal.slices is None) or any(world.missing()):
        return False
    return all(i not in doomed and is_up(host) for i, host in world.hosts.items())


def _is_member(status: Status, world: World) -> bool:
    """Of the attempt that last ran. `world` has one slice."""
    if world.shape.islands:
        return status.recovery.has_run
    return world.slices[0] in (status.members or ())


def _was_lost(status: Status, world: World, *, is_whole: bool) -> bool:
    """As opposed to being replaced by our own choice."""
    (slice_id,) = world.slices
    if why_slice_queued(world, slice_id) or not (is_whole or _is_member(status, world)):
        return True
    last = status.failure_just_before()
    if last is None or not _is_member(status, world):
        return False
    is_affected = last.slice == slice_id or not (is_whole or status.recovery.replace_all)
    return last.kind is FailureKind.INFRASTRUCTURE and is_affected


def _must_let_go(job: SPMDJob, status: Status, world: World) -> bool:
    instances = world.instances
    going = any(one.deleted or placement.is_outdated(one, status) for one in instances)
    if going or not instances or world.awaited or world.hosts_problem:
        return False
    if _is_member(status, world):
        # The job is waiting for it, so what it has left is worth keeping for that long.
        since = status.recovery.waiting_since or world.now
        if world.now < since + job.spec.restart.shrink_after_seconds:
            return False
    elif any(one.ending for one in instances):
        return True  # Or an instance that cannot start would be made again without a pause.
    if any(
        one.node and one.obstacle and world.now > one.created + _STUCK_SECONDS for one in instances
    ):
        return True
    if world.refusal is not None and any(world.missing()):
        return True
    placed = placement.partly_placed_since(instances)
    return placed is not None and world.now > placed + _PART_SECONDS
