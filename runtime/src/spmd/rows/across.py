"""What a pass over data has to do with the other islands.

A pass holds no round as it starts or goes on, since an island that returns starts its own while the
others are in the middle of theirs, and a step on a slow link must wait for nobody.
"""

from __future__ import annotations

import logging
from collections.abc import Generator
from contextlib import closing

from spmd.islands.current import FEEDING, current_islands, live_islands
from spmd.loop.steps import DataOrder, Step
from spmd.peers.group import Peers
from spmd.rows.dividing import Extent
from spmd.wording import name_some

_log = logging.getLogger("spmd")

_ROUND_CHARACTERS = 2**18


def compared(
    steps: Generator[Step, None, None], order: DataOrder, extent: Extent
) -> Generator[Step, None, None]:
    """On islands, any round that the script starts with one of these steps compares `order`."""
    return _compared(steps, order) if extent.membership.islands > 1 else steps


def settings_of_order(order: DataOrder) -> dict[str, str]:
    return {f"their data's {name.removeprefix('the ')}": str(order[name]) for name in order}


def _compared(steps: Generator[Step, None, None], order: DataOrder) -> Generator[Step, None, None]:
    settings = settings_of_order(order)
    with closing(steps):
        for step in steps:
            FEEDING.clear()
            FEEDING.update(settings)
            try:
                yield step
            finally:
                FEEDING.clear()


class Ending:
    """Tells an island whose streams have run out whether another still takes a step."""

    def __init__(self, peers: Peers, extent: Extent) -> None:
        self._peers = peers
        self._is_whole = len(peers.members) == extent.processes
        self._has_others = extent.membership.islands > 1
        self._stop: int | None = None

    @property
    def must_ask(self) -> bool:
        """An island that has yet to meet the others has held no round that it could miss."""
        return self._stop is None and self._is_whole and self._has_others and bool(live_islands())

    def others_take(self, step: int) -> bool:
        if self.must_ask and (islands := current_islands(self._peers)):
            stops = islands.poll("the end of a feed", step)
            if stops is None:
                return True
            self._stop = max(stops.values())
        return step < (self._stop or 0)


def from_all_islands(peers: Peers, extent: Extent, text: str) -> list[str]:
    """Each live island's ASCII text, in their order."""
    if len(peers.members) < extent.processes or not (islands := current_islands(peers)):
        raise ValueError(
            f"on islands, gather() needs a feed() whose mesh has all {extent.processes} of an "
            f"island's processes, and this one has {len(peers.members)}; or use a Loader"
        )
    rounds: list[dict[int, str]] = []
    while not rounds or _ROUND_CHARACTERS in map(len, rounds[-1].values()):
        piece = text[len(rounds) * _ROUND_CHARACTERS :][:_ROUND_CHARACTERS]
        rounds.append(islands.share("the results of gather()", piece))
    absent = [f"island {i}" for i in range(extent.membership.islands) if i not in rounds[-1]]
    if absent and peers.leads:
        _log.warning("gather() lacks the streams of %s, which is away", name_some(absent))
    return ["".join(pieces[island] for pieces in rounds) for island in sorted(rounds[-1])]
