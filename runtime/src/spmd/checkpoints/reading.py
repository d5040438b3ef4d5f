"""Finding the newest checkpoint that is whole. All hosts come to the same one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from spmd.checkpoints.folder import StepFolder
from spmd.loop.steps import DataOrder
from spmd.peers.group import Peers
from spmd.wording import name_some

_log = logging.getLogger("spmd")

Result = TypeVar("Result")


class DamageError(OSError):
    """The store answered, and a file is missing or is not what was written."""


class Read(NamedTuple):
    """A checkpoint that this host has found in order, with no help from the others."""

    order: DataOrder | None
    # Returns the state. All hosts call it together, and only if all have got this far.
    put_in_place: Callable[[], Any]


class Found(NamedTuple):
    step: int
    state: Any
    order: DataOrder | None
    # The newest checkpoint that is not known to be damaged. It is older than a snapshot's step.
    stored: int | None
    damaged: tuple[int, ...] = ()
    origin: str = "Checkpoint"
    # The handle on a state that no checkpoint has.
    held: Any = None
    # What a snapshot says that the state is meant to hold. A checkpoint has it in its notes.
    excused: Mapping[str, int] | None = None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and what led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def newest_whole(
    folder: StepFolder,
    peers: Peers,
    newest: int | None,
    read: Callable[[int], Found],
    rival: Callable[[int | None], Found | None],
    before: Callable[[int], int | None],
) -> Found | None:
    """None if nothing was saved. `rival` gives a state that is newer than a step, if it has one."""
    damage: dict[int, str] = {}
    step = newest
    while (found := rival(step)) or step is not None:
        if found is None and step is not None:
            try:
                found = read(step)
            except DamageError as error:
                damage[step] = str(error)
        if found is not None:
            if peers.leads:
                for bad, how in damage.items():
                    message = "%s is damaged (%s). Resuming from step %d instead"
                    _log.warning(message, folder.place(bad), how, found.step)
            return found._replace(damaged=tuple(damage))
        assert step is not None
        step = before(step)
    if not damage:
        return None
    faults = name_some([f"step {bad} ({how})" for bad, how in damage.items()], "; ")
    raise DamageError(
        f"no checkpoint in {folder.path} is whole: {faults}. Bring one back from a copy, or use "
        "another folder to start again"
    )


def read_together(peers: Peers, step: int, read: Callable[[int], Read]) -> Found:
    found = _together(peers, f"the reading of checkpoint {step}", partial(_read_twice, step, read))
    state = _together(peers, f"the loading of checkpoint {step}", found.put_in_place)
    return Found(step, state, found.order, stored=step)


def _read_twice(step: int, read: Callable[[int], Read]) -> Read:
    """Libraries take some passing errors for a missing file, so damage must be seen twice."""
    with suppress(DamageError):
        return read(step)
    return read(step)


def _together(peers: Peers, topic: str, work: Callable[[], Result]) -> Result:
    """Raises on all hosts if it does on any. Damage that one has found explains any other error."""
    raised: Exception | None = None
    try:
        result = work()
    except Exception as error:
        raised = error
    own = str(raised) if isinstance(raised, DamageError) else None
    if damage := peers.settle(topic, own, lambda found: next(filter(None, found.values()), None)):
        raise DamageError(damage)
    peers.any(topic, False, raised)
    return result
