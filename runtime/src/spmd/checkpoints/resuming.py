"""Which checkpoint a restore takes, and which it leaves behind. The first host looks, for all."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from spmd.checkpoints.folder import StepFolder
from spmd.checkpoints.notes import Notes
from spmd.checkpoints.reading import DamageError, Found, Read, newest_whole, read_together
from spmd.checkpoints.retention import ranked
from spmd.checkpoints.sharing import first_host_does
from spmd.peers.group import Peers
from spmd.wording import name_some

_log = logging.getLogger("spmd")

BEST = "best"


def checked_step(step: Any) -> int | str | None:
    if step is None or isinstance(step, str):
        if step in (None, BEST):
            return step
    elif not isinstance(step, bool):
        with suppress(TypeError):
            if (number := operator.index(step)) >= 0:
                return number
    raise ValueError(f"step is {step!r}; use a checkpoint's step, 'best', or None for the latest")


class Search:
    """One restore's way through the folder. All hosts make the same calls."""

    def __init__(self, folder: StepFolder, peers: Peers, *, wants_finite: bool) -> None:
        self._folder, self._peers, self._wants_finite = folder, peers, wants_finite
        # The checkpoint to read, and its notes.
        self.step: int | None = None
        self.notes = Notes()
        # Whether the script named it, so that nothing may stand in for it.
        self.is_exact = False
        self._later: list[int] = []
        self._faults: dict[int, str] = {}

    def begin(self, latest: int | None, wanted: int | str | None, *, once: bool) -> None:
        """With `once`, a step that the run has gone back to already is not gone back to again."""
        if wanted is not None:
            topic, look_up = f"the search for step {wanted}", partial(self._look_up, wanted, once)
            step, steps, is_done = first_host_does(self._peers, topic, look_up)
            if not is_done:
                self._require(wanted, step, steps)
                self.is_exact, self._later = True, [other for other in steps if other > step]
                latest = step
        self._move_to(lambda: latest)

    def find(
        self, read: Callable[[int], Read], rival: Callable[[int | None], Found | None]
    ) -> Found | None:
        load = partial(self._read, read=read)
        if not self.is_exact or self.step is None:
            return newest_whole(self._folder, self._peers, self.step, load, rival, self._before)
        try:
            return load(self.step)
        except DamageError as error:
            place = self._folder.place(self.step)
            raise DamageError(f"{place} is damaged ({error}); restore another step") from None

    def left_behind(self, found: Found | None) -> dict[int, str]:
        """The steps that would be in the way of new saves, each with a word for why it is left."""
        return {
            **dict.fromkeys(self._later, "abandoned"),
            **dict.fromkeys(self._faults, "not-finite"),
            **dict.fromkeys(found.damaged if found else (), "damaged"),
        }

    def explain(self, found: Found | None) -> str:
        """Logs and returns why the run does not resume from its newest checkpoint."""
        why = ""
        if self.is_exact and (self._later or self.notes.fault):
            why = f"went back to step {self.step}, as the script asked"
            why += f", though it has {self.notes.fault}" if self.notes.fault else ""
            self._say(f"{why}. The next save will set any later checkpoints aside")
        elif self._faults and (found is None or found.step < max(self._faults)):
            newest = max(self._faults)
            why = f"checkpoint {newest} is not finite: it has {self._faults[newest]}"
            start = "Starting over, since no finite state was saved"
            if found is not None:
                start = f"Resuming from step {found.step}, the last finite state"
            self._say(f"{why}. {start}. If it is meant to hold that, pass check_finite=False")
        return why

    def _read(self, step: int, read: Callable[[int], Read]) -> Found:
        return read_together(self._peers, step, read)

    def _look_up(self, wanted: int | str, once: bool) -> tuple[int | None, list[int], bool]:
        folder = self._folder
        if isinstance(wanted, str):
            noted = folder.all_notes()
            return next((best.step for best in ranked(noted)), None), list(noted), False
        if once and wanted in folder.gone_back_to(folder.names(folder.path)):
            self._say(
                f"the run has gone back to step {wanted} already, so it resumes from its latest "
                f"state. To go back there again, remove {folder.record_of_going_back(wanted)}"
            )
            return None, [], True
        return wanted, list(folder.committed()), False

    def _require(self, wanted: int | str, step: int | None, steps: list[int]) -> None:
        if step is None:
            raise FileNotFoundError(
                f"no checkpoint in {self._folder.path} has a metric, so none is the best; "
                "give save() a metric"
            )
        if step not in steps:
            nearest = sorted(steps, key=lambda other: abs(other - step))
            held = name_some(list(map(str, nearest)))
            fix = f"use one of the steps {held}" if steps else "it holds no checkpoint at all"
            raise FileNotFoundError(f"{self._folder.path} holds no step {wanted}; {fix}")

    def _before(self, step: int) -> int | None:
        self._move_to(partial(self._folder.latest_step, step))
        return self.step

    def _move_to(self, first: Callable[[], int | None]) -> None:
        def walk() -> tuple[int | None, Notes, list[tuple[int, str]]]:
            step = first()
            faults: list[tuple[int, str]] = []
            while step is not None:
                notes = self._folder.step_notes(step)
                if notes.finite is not False or self.is_exact or not self._wants_finite:
                    return step, notes, faults
                faults.append((step, notes.fault))
                step = self._folder.latest_step(before=step)
            return None, Notes(), faults

        self.step, fields, faults = first_host_does(self._peers, "the checkpoint to read", walk)
        self.notes = Notes(*fields)
        self._faults.update(faults)

    def _say(self, message: str) -> None:
        if self._peers.leads:
            _log.warning("%s", message)
