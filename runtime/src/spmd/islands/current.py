"""This process's one `Islands`, and whether they are copies of a model or its stages."""

from __future__ import annotations

import atexit
import os

from spmd.islands.group import Islands
from spmd.islands.membership import Membership
from spmd.islands.stages import Stages
from spmd.peers.group import Peers

_made: list[Islands] = []
_stages: list[Stages] = []
# The first thing that has taken each island to hold the whole model.
_took_them_for_copies: list[str] = []
# The settings of the data that the script has a batch of. Each round compares them.
FEEDING: dict[str, str] = {}


def current_islands(peers: Peers) -> Islands | None:
    """None in a job without islands. `peers` are all of this island's processes, by rank.

    The first call begins to listen and to dial, and waits for nobody. Call it early.
    """
    if not _made and Membership.of(os.environ).islands > 1:
        _made.append(Islands(os.environ, peers.members.index(peers.process), len(peers.members)))
        _made[0].feeding = FEEDING
        atexit.register(_made[0].close)
    return _made[0] if _made else None


def current_stages() -> Stages | None:
    """None unless the job has islands, and the script has made them stages."""
    return _stages[0] if _stages and _stages[0].count > 1 else None


def has_a_pipeline() -> bool:
    """With or without islands."""
    return bool(_stages)


def become_stages(peers: Peers) -> Stages:
    """For the rest of the process's life."""
    membership = Membership.of(os.environ)
    if (count := membership.islands) == 1:
        _stages[:] = [Stages(None, peers, 1)]
        return _stages[0]
    if membership.sizes[0] < count:
        raise ValueError(
            f"minSlices is {membership.sizes[0]}, but a Pipeline needs all {count} of its islands "
            "at every step; remove minSlices from the manifest"
        )
    if _took_them_for_copies:
        raise RuntimeError(
            f"{_took_them_for_copies[0]} came before the Pipeline, and so took each island to hold "
            "the whole model; make the Pipeline first"
        )
    if not _stages:
        _stages.append(Stages(current_islands(peers), peers, count))
    return _stages[0]


def stages_for(user: str) -> Stages | None:
    """As `current_stages`, for a user that no later Pipeline could set right."""
    if not (_stages or _took_them_for_copies):
        _took_them_for_copies.append(user)
    return current_stages()


def require_copies(user: str) -> None:
    if stages_for(user):
        raise RuntimeError(
            f"{user} needs islands that each hold the whole model, and these are the stages of a "
            "Pipeline; remove it, since step() gives each stage its gradients and the loss"
        )


def live_islands() -> tuple[int, ...]:
    """Empty until this process has met the others. It starts nothing."""
    return _made[0].live if _made else ()
