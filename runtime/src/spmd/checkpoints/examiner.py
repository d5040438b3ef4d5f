"""Examining states for inf and NaN. A host sees its own shards, and all come to one verdict."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from spmd.checkpoints import finite
from spmd.checkpoints.finite import Levels
from spmd.checkpoints.notes import Notes
from spmd.peers.group import Peers

_log = logging.getLogger("spmd")


class Surveyor(Protocol):
    """A framework's way to the level of each array of floats. All hosts make the same calls."""

    def of_state(self, state: Any) -> Levels:
        """As the script has it. It changes nothing, and skips what has no values yet."""

    def of_save(self, held: Any, packed: Any) -> Levels:
        """As `Storage.hold` and `Storage.pack` gave it."""

    def sizes(self, state: Any) -> dict[str, int]:
        """How many values each of those arrays has, on all hosts together."""


class Examiner:
    """All hosts make the same calls. With no surveyor, it examines nothing."""

    def __init__(self, surveyor: Surveyor | None, peers: Peers) -> None:
        self._surveyor, self._peers = surveyor, peers
        # None until it is known what the run is meant to hold.
        self.excused: Levels | None = None
        self._initial: Levels | None = None
        self._was_finite = True

    @property
    def is_on(self) -> bool:
        return self._surveyor is not None

    def starts_from(self, initial: Any) -> None:
        if self._surveyor and self.excused is None:
            self._initial = self._together(partial(self._surveyor.of_state, initial))

    def require_finite(self, state: Any) -> None:
        """For a state that the run would start over with, after it has trained."""
        if self._surveyor and self.excused is not None:
            levels = self._together(partial(self._surveyor.of_state, state))
            if fault := finite.fault(levels, self.excused):
                raise FloatingPointError(
                    f"restore() was given a state with {fault}, and no finite checkpoint can take "
                    "its place; give it a newly made state to start over"
                )

    def resumes(self, step: int, state: Any, excused: Levels | None) -> None:
        """`excused` is what was stored with the state, if it was examined then."""
        if not self._surveyor or self.excused is not None:
            return
        self.excused = excused
        if excused is None:
            levels = self._together(partial(self._surveyor.of_state, state))
            self._excuse(step, levels, self._surveyor.sizes(state))

    def first_save(
        self, step: int, state: Any, held: Any, packed: Any, stored: Callable[[], Notes]
    ) -> None:
        """`stored` gives the notes of the checkpoint before it, for a run that restored none."""
        if not self._surveyor or self.excused is not None:
            return
        self.excused = stored().excused
        if self.excused is None:
            levels = self._together(partial(self._surveyor.of_save, held, packed))
            self._excuse(step, levels, self._surveyor.sizes(state))

    def judge(self, step: int, held: Any, packed: Any, notes: Notes) -> Notes:
        """The notes of a checkpoint, with the verdict."""
        if not self._surveyor:
            return notes
        levels = self._together(partial(self._surveyor.of_save, held, packed))
        fault = finite.fault(levels, self.excused or {})
        if fault and self._was_finite and self._peers.leads:
            _log.warning(
                "step %d is not finite: it has %s. It is saved, but a restart will resume from the "
                "last finite state. If the state is meant to hold that, pass check_finite=False",
                step,
                fault,
            )
        self._was_finite = not fault
        return notes._replace(finite=not fault, fault=fault, excused=self.excused)

    def _excuse(self, step: int, levels: Levels, sizes: dict[str, int]) -> None:
        self.excused = finite.excuses(self._initial or {}, levels, sizes)
        if self._peers.leads and (new := finite.fault(levels, self._initial or {})):
            is_meant = not finite.fault(levels, self.excused)
            verdict = "That is taken as meant" if is_meant else "It is not finite"
            unlike = ", unlike the initial state" if self._initial else ""
            _log.warning("step %d has %s%s. %s", step, new, unlike, verdict)

    def _together(self, survey: Callable[[], Levels]) -> Levels:
        own: Levels = {}
        raised = None
        try:
            own = survey()
        except Exception as error:
            raised = error
        faults = {leaf: level for leaf, level in own.items() if level}
        topic = "the check for NaN"
        found = self._peers.settle(topic, faults, lambda each: finite.worst(each.values()), raised)
        return {**own, **found}
