"""All hosts load part of another run's checkpoint together. They only read its folder."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from spmd.checkpoints.folder import StepFolder
from spmd.checkpoints.listing import choose_step, naming_damage
from spmd.checkpoints.matching import Match, Request
from spmd.loop.training import TrainingLoop
from spmd.peers.group import Peers
from spmd.wording import name_some

_log = logging.getLogger("spmd")

Result = TypeVar("Result")


class Ready(NamedTuple):
    """A checkpoint that this host has found to fit, with no help from the others."""

    match: Match
    # Returns the state. All hosts call it together.
    put_in_place: Callable[[], Any]


def borrow(
    folder: StepFolder,
    step: int | str | None,
    request: Request,
    peers: Peers,
    loop: TrainingLoop,
    prepare: Callable[[int], Ready],
) -> Any:
    """Raises on all hosts if it does on any."""
    peers.agree("load_from()", {"source": folder.path, "step": step, **request._asdict()})
    own = on_all_hosts(peers, "the source's step", lambda: choose_step(folder, step))
    # The other run may still be saving, so hosts may have seen different steps as the latest.
    chosen = peers.settle("the source's step", own, lambda steps: min(steps.values()))
    place = folder.place(chosen)
    with naming_damage(folder, chosen):
        ready = on_all_hosts(peers, f"the reading of checkpoint {chosen}", lambda: prepare(chosen))
        state = on_all_hosts(peers, f"the loading of checkpoint {chosen}", ready.put_in_place)
    if peers.leads and (left_over := ready.match.left_over):
        _log.warning(
            "%s also holds %s, for which the state has no place", place, name_some(left_over)
        )
    # No error, since the state may be another than the one that was restored, such as a teacher's.
    if peers.leads and loop.resumes_at:
        _log.warning(
            "load_from() has loaded %s into a run that has just resumed at step %d. If that state "
            "is the one in training, its progress is lost: load it only if restore() returns 0",
            place,
            loop.resumes_at,
        )
    return state


def on_all_hosts(peers: Peers, topic: str, work: Callable[[], Result]) -> Result:
    """Waits for all hosts. If one fails it raises its own error, and the others PeerError."""
    raised = None
    try:
        result = work()
    except Exception as error:
        raised = error
    peers.any(topic, False, raised)
    return result
