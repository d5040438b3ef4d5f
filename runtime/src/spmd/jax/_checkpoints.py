"""The Checkpointer's public face. Orbax is imported only when one is made."""

from __future__ import annotations

import os

import jax

from spmd.checkpoints.checkpointer import Rules
from spmd.checkpoints.folder import checkpoint_directory
from spmd.checkpoints.islands.checkpointer import IslandCheckpointer
from spmd.checkpoints.retention import Retention
from spmd.islands.means import has_islands
from spmd.jax._internals import peers_of, sync_point
from spmd.loop.current import current_loop


class Checkpointer(IslandCheckpointer):
    """Saves in the background, resumes on any mesh, and stops all hosts together on SIGTERM.

    Every process of the job must make it, and make the same calls. Leaving its `with` block
    without an error saves the last step.

    Args:
      directory: a folder or bucket that all hosts share; by default the manifest's checkpointDir.
      every: steps between saves. With 100, they follow steps 99, 199 and so on. None is never.
      every_seconds: also save once this long has passed since the last save.
      keep: how many of the latest finite checkpoints to keep; None keeps all.
      keep_every: also save after this many steps each time, and never remove those checkpoints.
      keep_best: how many checkpoints to keep for having the best `metric` that `save` was given.
      best_mode: "min" if a lower metric is better, or "max".
      check_finite: False lets a state with new inf or NaN count like any other.
      snapshot_every: steps between copies of the state to the hosts' memory, from which the job's
        next attempt resumes if they are newer than the last checkpoint; None takes none. On
        islands, the copy only stands in for a state that has been donated or overwritten.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        every: int | None = 100,
        every_seconds: float | None = None,
        keep: int | None = 3,
        keep_every: int | None = None,
        keep_best: int = 1,
        best_mode: str = "min",
        check_finite: bool = True,
        snapshot_every: int | None = None,
    ) -> None:
        try:
            from spmd.jax._finite import JaxSurveyor
            from spmd.jax._orbax import OrbaxStorage
            from spmd.jax._snapshots import JaxCutter
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"Checkpointer needs Orbax ({error}); run `pip install orbax-checkpoint` "
                "on every host, or add it to the image"
            ) from error
        retention = Retention(keep, keep_every, keep_best, best_mode).checked()
        peers = peers_of(range(jax.process_count()))
        storage = OrbaxStorage(checkpoint_directory(directory), retention)
        snapshots = (snapshot_every, JaxCutter(storage.hold, keeps_layouts=has_islands()))
        rules = Rules(every_seconds, retention, JaxSurveyor() if check_finite else None)
        super().__init__(storage, peers, current_loop(), every, sync_point(), *snapshots, rules)
