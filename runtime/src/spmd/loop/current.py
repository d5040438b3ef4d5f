"""This process's training loop. Only the public adapters look it up; all else is handed it."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable

from spmd.loop.reporting import Reporter
from spmd.loop.training import TrainingLoop


class _ProcessLoop(TrainingLoop):
    def __reduce__(self) -> tuple[Callable[[], TrainingLoop], tuple[()]]:
        """A Loader that is copied, or pickled for a worker, belongs to the loop where it lands."""
        return current_loop, ()


_LOOP = _ProcessLoop(Reporter(os.environ))
atexit.register(_LOOP.end_passes)


def current_loop() -> TrainingLoop:
    return _LOOP
