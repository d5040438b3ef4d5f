"""Whether memory allows a standby. No I/O.

Kubernetes may kill a whole container when one process runs out, so it is not enough that the kernel
would pick the standby first. It must have gone before memory is short.
"""

from __future__ import annotations

from spmd_supervisor.joining.memory import Room

_MB = 10**6
_LEAST_MARGIN, _MOST_MARGIN = 256 * _MB, 8000 * _MB
# More than the threads of a host take from the kernel.
_BYTES_PER_SECOND = 10_000 * _MB
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.02, 2.0


def shortage(room: Room | None, *, to_start: bool) -> str:
    """Empty if there is none."""
    if room is None:
        return ""
    needed = _margin(room) + (_LEAST_MARGIN if to_start else 0)
    if room.free >= needed:
        return ""
    free, limit = max(room.free, 0) // _MB, room.limit // _MB
    return f"only {free} of {limit} MB of memory was free, and a standby needs {needed // _MB} MB"


def seconds_until_short(room: Room | None) -> float:
    """At the soonest, within bounds."""
    spare = _LONGEST_SECONDS if room is None else (room.free - _margin(room)) / _BYTES_PER_SECOND
    return min(max(spare, _SHORTEST_SECONDS), _LONGEST_SECONDS)


def _margin(room: Room) -> int:
    return min(max(room.limit // 5, _LEAST_MARGIN), _MOST_MARGIN)
