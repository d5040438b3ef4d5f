"""What a framework supplies to a Checkpointer, and how a state is made ready for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from spmd.checkpoints.folder import StepFolder
from spmd.checkpoints.leaves import require_same_everywhere
from spmd.checkpoints.reading import Read
from spmd.checkpoints.writer import Team
from spmd.loop.steps import DataOrder
from spmd.peers.group import Peers


class Storage(Protocol):
    """A framework's checkpoints in one folder. All hosts make the same calls."""

    @property
    def folder(self) -> StepFolder: ...

    def read(self, step: int, like: Any, allow_cast: bool) -> Read:
        """It must wait for no other host. Raises DamageError, but never for a passing error."""

    def hold(self, state: Any) -> Any:
        """A cheap handle on the state as it is now, in case it has to be saved later."""

    def is_intact(self, held: Any) -> bool:
        """False once the program has overwritten or freed what `hold` was given."""

    def pack(self, held: Any) -> Any:
        """The state as it will be stored. Raises, with the leaf's name, if it cannot be."""

    def fingerprints(self, packed: Any) -> dict[str, str]:
        """By name, of each leaf that a host has its own copy of, and of the others' shapes."""

    def start_writing(
        self, step: int, packed: Any, order: DataOrder | None, team: Team
    ) -> Callable[[], None]:
        """Returns what is left to do in the background."""


def pack_together(storage: Storage, peers: Peers, step: int, held: Any) -> Any:
    """Raises on all hosts if one cannot store its state, or if their states differ."""
    packed, fingerprints, raised = None, {}, None
    try:
        packed = storage.pack(held)
        if len(peers.members) > 1:
            fingerprints = storage.fingerprints(packed)
    except Exception as error:
        raised = error
    require_same_everywhere(peers, step, fingerprints, raised)
    return packed
