"""Who keeps a copy of whose shards, and whether there is room for it all. No I/O."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from spmd.checkpoints.snapshots.image import Unusable

# The share of a memory limit that large snapshots leave free, for the script to grow into.
_LEFT_ALONE = 0.1


class Member(NamedTuple):
    """A process. Lists of them are in the order of their numbers."""

    host: str
    node: str
    slice: str
    likeness: str
    # Of one buffer for its shards, and of the copies that exist only while it saves.
    size: int
    passing: int
    # What its four buffers have already.
    capacities: Sequence[int]
    # The processes of one pool share the bytes that are free there.
    pool: str
    free: int
    limit: int


_Distance = tuple[bool, bool, bool]


def keepers(members: Sequence[Member]) -> list[int | None]:
    """For each process, the one that keeps its copy. No process keeps more than one.

    It is None for a process that has a replica as far away, and in a job of one host.
    """
    places: dict[str, list[set[str]]] = defaultdict(lambda: [set(), set(), set()])
    for member in members:
        for seen, place in zip(places[member.likeness], _places(member)):
            seen.add(place)

    def score(ring: list[int]) -> list[int]:
        return [sum(apart) for apart in zip(*map(_distance, members, (members[k] for k in ring)))]

    ring = max((_ring(members, level) for level in range(3)), key=score)
    return [
        keeper
        if _distance(member, members[keeper]) > tuple(len(s) > 1 for s in places[member.likeness])
        else None
        for member, keeper in zip(members, ring)
    ]


def _places(member: Member) -> tuple[str, str, str]:
    return member.host, member.node, member.slice


def _distance(one: Member, other: Member) -> _Distance:
    return one.host != other.host, one.node != other.node, one.slice != other.slice


def _ring(members: Sequence[Member], level: int) -> list[int]:
    """With each host, node or slice in one stretch, all look as far ahead as the longest is."""
    count = len(members)
    order = sorted(range(count), key=lambda at: _places(members[at])[level::-1])
    longest = max(Counter(_places(member)[level] for member in members).values())
    ahead = dict(zip(order, order[longest % count :] + order))
    return [ahead[process] for process in range(count)]


def copy_sizes(members: Sequence[Member], keeper_of: Sequence[int | None]) -> list[int]:
    """For each process, the size of the copy that it keeps."""
    sizes = {keeper: member.size for member, keeper in zip(members, keeper_of)}
    return [sizes.get(process, 0) for process in range(len(members))]


def require_room(members: Sequence[Member], copies: Sequence[int]) -> None:
    needs: Counter[str] = Counter()
    for member, copy in zip(members, copies):
        sizes = zip([member.size, member.size, copy, copy], member.capacities)
        needs[member.pool] += member.passing + sum(max(0, size - has) for size, has in sizes)
    for member in members:
        need = needs[member.pool]
        margin = min(need, int(member.limit * _LEFT_ALONE))
        if need + margin > member.free:
            raise Unusable(
                f"they need {_megabytes(need)} more on {member.pool}, which has "
                f"{_megabytes(member.free)} free of {_megabytes(member.limit)} and must keep "
                f"{_megabytes(margin)}; give it more memory, or spread the state over more hosts"
            )


def _megabytes(size: int) -> str:
    return f"{max(0, size) / 1e6:,.0f} MB"
