"""Where each data shard's stream stood at a step. It is stored with the order of the data.

The stored form is `{"step": step, "shards": {index: bookmark}}`, under `POSITION` in a feed's
order. What a bookmark holds is the business of `spmd.rows.resuming`.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from spmd.loop.orders import POSITION, combined, parts
from spmd.loop.steps import DataOrder
from spmd.peers.group import Peers
from spmd.peers.sharing import everyones

# How far a script may look ahead of the step that it saves.
_STEPS_KEPT = 64


class OwnPosition(NamedTuple):
    step: int
    shard: int
    bookmark: Any
    hosts: int  # How many take part in the feed.


class Trail:
    """This host's positions at the steps that a feed has last handed over."""

    def __init__(self) -> None:
        self._positions: deque[OwnPosition] = deque(maxlen=_STEPS_KEPT)
        # To be logged if the feed turns out to be for training.
        self.warning = ""

    def add(self, position: OwnPosition) -> None:
        self._positions.append(position)

    def beside(self, order: DataOrder, step: int) -> DataOrder:
        own = next((each for each in reversed(self._positions) if each.step == step), None)
        return order if own is None else {**order, POSITION: own}


def with_all_positions(order: DataOrder | None, peers: Peers) -> DataOrder | None:
    """The order to store. All of `peers` must ask together, since each knows only its own."""
    return order and combined([_with_all(part, peers) for part in parts(order)])


def _with_all(order: DataOrder, peers: Peers) -> DataOrder:
    own = order.get(POSITION)
    if not isinstance(own, OwnPosition):
        return order
    if own.hosts != len(peers.members):  # The others do not know of this feed, and will not ask.
        return {name: value for name, value in order.items() if name != POSITION}
    texts = everyones(peers, "the streams' positions", json.dumps([str(own.shard), own.bookmark]))
    return {**order, POSITION: {"step": own.step, "shards": dict(map(json.loads, texts))}}


class Stored:
    """The positions that were restored. Feeds take them in the order in which they begin."""

    def __init__(self, order: DataOrder | None, start: int) -> None:
        found = (part.get(POSITION) for part in parts(order or {}))
        self.start = start
        self._free: list[dict[str, Any] | None] = [
            position["shards"] for position in found if position and position["step"] == start - 1
        ]
        self.is_unused = bool(self._free)

    @contextmanager
    def taken(self) -> Iterator[dict[str, Any] | None]:
        """Each shard's bookmark, for as long as a feed runs.

        One that is left early, such as after a look at one batch, gives them back. One that ends
        does not, since the next epoch's feed may start at the same step.
        """
        self.is_unused = False
        place = next((i for i, shards in enumerate(self._free) if shards), None)
        if place is None:
            yield None
            return
        shards, self._free[place] = self._free[place], None
        try:
            yield shards
        except BaseException:
            self._free[place] = shards
            raise
