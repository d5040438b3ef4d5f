"""The Checkpointer's public face. Orbax is imported only when one is made."""

from __future__ import annotations

import os

import jax

from spmd.arguments import whole_number_or_none
from spmd.checkpoints.checkpointer import BaseCheckpointer
from spmd.checkpoints.folder import checkpoint_directory
from spmd.jax._internals import peers_of, sync_point
from spmd.loop.current import current_loop


class Checkpointer(BaseCheckpointer):
    """Saves in the background, resumes on any mesh, and stops all hosts together on SIGTERM.

    Every process of the job must make it, and make the same calls. Leaving its `with` block
    without an error saves the last step.

    Args:
      directory: a folder or bucket that all hosts share; by default the manifest's checkpointDir.
      every: steps between saves. With 100, they follow steps 99, 199 and so on.
      keep: how many checkpoints to keep; None keeps all.
      snapshot_every: steps between copies of the state to the hosts' memory, from which the job's
        next attempt resumes if they are newer than the last checkpoint; None takes none.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        every: int = 100,
        keep: int | None = 3,
        snapshot_every: int | None = None,
    ) -> None:
        try:
            from spmd.jax._orbax import OrbaxStorage
            from spmd.jax._snapshots import JaxCutter
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"Checkpointer needs Orbax ({error}); run `pip install orbax-checkpoint`, "
                "or add it to the image"
            ) from error
        keep = whole_number_or_none("keep", keep, 1)
        peers = peers_of(range(jax.process_count()))
        storage = OrbaxStorage(checkpoint_directory(directory), keep)
        snapshots = (snapshot_every, JaxCutter(storage.hold))
        super().__init__(storage, peers, current_loop(), every, sync_point(), *snapshots)
