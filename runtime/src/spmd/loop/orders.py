"""The order of a loop's data, as a checkpoint stores it, and whether a resume keeps it. No I/O."""

from __future__ import annotations

from collections.abc import Sequence

from spmd.loop.steps import DataOrder

# A stored form. The first pass's settings stay at the top, which is all that one pass needs.
_OTHERS = "together with"
# Where a feed's streams stood. It is no setting, and differs at every step.
POSITION = "position"


def combined(orders: Sequence[DataOrder]) -> DataOrder | None:
    """One order for all the passes that a loop takes its batches from."""
    if len(orders) > 1:
        return {**orders[0], _OTHERS: [dict(order) for order in orders[1:]]}
    return orders[0] if orders else None


def order_changes(saved: DataOrder, now: DataOrder) -> list[str]:
    """The settings by which a pass of the saved loop has become another.

    A pass that is only added, or only missing, is no change. A script makes its Loaders one by one,
    and an evaluation that was under way at the save does not resume with the training.
    """
    gone, new = parts(saved), []
    for order in parts(now):
        if same := [old for old in gone if not _differences(old, order)]:
            gone.remove(max(same, key=len))
        else:
            new.append(order)
    return min((_differences(old, order) for order in new for old in gone), key=len, default=[])


def parts(order: DataOrder) -> list[DataOrder]:
    first = {name: value for name, value in order.items() if name != _OTHERS}
    return [first, *order.get(_OTHERS, ())]


def _differences(saved: DataOrder, now: DataOrder) -> list[str]:
    """A setting that was not saved is no change: an earlier release may not have known of it."""
    return [
        f"{name} was {value} and is now {now.get(name, 'not set')}"
        for name, value in saved.items()
        if name != POSITION and value != now.get(name)
    ]
