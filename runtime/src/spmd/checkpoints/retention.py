"""Which checkpoints are kept, and which are the best. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from spmd.arguments import whole_number, whole_number_or_none
from spmd.checkpoints.notes import Notes


class Best(NamedTuple):
    step: int
    metric: float


class Retention(NamedTuple):
    """The Checkpointer's arguments of the same names."""

    keep: int | None = None
    keep_every: int | None = None
    keep_best: int = 1
    best_mode: str = "min"

    def checked(self) -> Retention:
        if self.best_mode not in ("min", "max"):
            raise ValueError(
                f"best_mode is {self.best_mode!r}; use 'min' if a lower metric is better, or 'max'"
            )
        return Retention(
            whole_number_or_none("keep", self.keep, 1),
            whole_number_or_none("keep_every", self.keep_every, 1),
            whole_number("keep_best", self.keep_best, 0),
            self.best_mode,
        )

    def kept(self, noted: Mapping[int, Notes], pinned: Iterable[int] = ()) -> set[int]:
        """A state that is not finite takes no other's place, and stays only as the newest."""
        steps = sorted(noted, reverse=True)
        finite = [step for step in steps if noted[step].finite is not False]
        every = self.keep_every
        lasting = [s for s in steps if noted[s].lasting or (every and (s + 1) % every == 0)]
        best = [each.step for each in ranked(noted)[: self.keep_best]]
        return {*steps[: self.keep and 1], *finite[: self.keep], *lasting, *best, *pinned}

    def is_among_best(self, step: int, notes: Notes, noted: Mapping[int, Notes]) -> bool:
        return any(each.step == step for each in ranked({**noted, step: notes})[: self.keep_best])


def ranked(noted: Mapping[int, Notes]) -> list[Best]:
    """The best first, and of equals the earliest. The newest metric's mode holds for them all."""
    rivals = [
        Best(step, notes.metric)
        for step, notes in sorted(noted.items())
        if notes.metric is not None and notes.finite is not False
    ]
    is_max = bool(rivals) and noted[rivals[-1].step].best_mode == "max"
    return sorted(rivals, key=lambda each: each.metric, reverse=is_max)
