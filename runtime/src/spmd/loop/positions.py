"""Where each stream stood at a step. It is stored with the order of the data."""

from __future__ import annotations

from spmd.loop.steps import DataOrder
from spmd.peers.group import Peers


def with_all_positions(order: DataOrder | None, peers: Peers) -> DataOrder | None:
    """The order to store. All of `peers` must ask together, since each knows only its own."""
    return order
