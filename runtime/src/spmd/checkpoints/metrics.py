"""The metric that a script gives with a step, and whether it earns that step a checkpoint."""

from __future__ import annotations

import logging
import math
import numbers
from typing import Any

from spmd.checkpoints.folder import StepFolder
from spmd.checkpoints.notes import Notes
from spmd.checkpoints.retention import Retention, ranked
from spmd.checkpoints.sharing import first_host_does
from spmd.peers.group import Peers, require_same

_log = logging.getLogger("spmd")

# Hosts may add up the same numbers in different orders.
_ROUNDING = 1e-5


def as_number(metric: Any) -> float:
    """From a number, or from an array of one, which may still be on its way from a device."""
    shape = getattr(metric, "shape", None)
    value = metric.item() if shape is not None and math.prod(shape) == 1 else metric
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        what = f"of shape {list(shape)}" if shape else f"a {type(value).__name__}"
        raise ValueError(f"metric is {what}; use one number, such as an evaluation's mean loss")
    return float(value)


class Scoreboard:
    """All hosts make the same calls, and only once the job has its folder."""

    def __init__(self, folder: StepFolder, peers: Peers, retention: Retention) -> None:
        self._folder, self._peers, self._retention = folder, peers, retention
        # The best of the checkpoints, with any that is being written. None until it is needed.
        self._best: dict[int, Notes] | None = None

    def scored(self, step: int, notes: Notes, metric: float) -> Notes:
        metric = self._peers.settle(f"the metric of step {step}", metric, _common)
        if not math.isfinite(metric) and self._peers.leads:
            _log.warning("the metric of step %d is %s, so it cannot be the best", step, metric)
        usable = metric if math.isfinite(metric) else None
        return notes._replace(metric=usable, best_mode=self._retention.best_mode)

    def is_among_best(self, step: int, notes: Notes) -> bool:
        if notes.metric is None:
            return False
        if self._best is None:
            stored = first_host_does(self._peers, "the best checkpoints", self._stored)
            self._best = {step: Notes(metric, notes.best_mode) for step, metric in stored}
        return self._retention.is_among_best(step, notes, self._best)

    def was_saved(self, step: int, notes: Notes) -> None:
        if self._best is not None:
            noted = {**self._best, step: notes}
            self._best = {s: noted[s] for s, _ in ranked(noted)[: self._retention.keep_best]}

    def forget(self) -> None:
        """The run may have gone back, and left some of its checkpoints behind."""
        self._best = None

    def _stored(self) -> list[Any]:
        return ranked(self._folder.all_notes())


def _common(by_host: dict[str, float]) -> float:
    first = next(iter(by_host.values()))
    if not all(math.isclose(first, other, rel_tol=_ROUNDING) for other in by_host.values()):
        require_same({host: {"the metric": str(metric)} for host, metric in by_host.items()})
    return first
