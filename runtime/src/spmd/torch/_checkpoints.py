"""The Checkpointer's public face, and checkpoints as plain state dicts."""

from __future__ import annotations

import os
from typing import Any

import torch

from spmd.checkpoints.checkpointer import Rules
from spmd.checkpoints.folder import checkpoint_directory
from spmd.checkpoints.listing import choose_step, naming_damage
from spmd.checkpoints.retention import Retention
from spmd.checkpoints.stages.checkpointer import StageCheckpointer, own_directory
from spmd.loop.current import current_loop
from spmd.torch import _state
from spmd.torch._finite import TorchSurveyor
from spmd.torch._folder import Folder
from spmd.torch._snapshots import TorchCutter
from spmd.torch._start import joined
from spmd.torch._storage import DistributedStorage
from spmd.torch._tensors import TensorFiles


class Checkpointer(StageCheckpointer):
    """Saves in the background, resumes on any mesh, and stops all hosts together on SIGTERM.

    The state is a nest of models, optimizers, anything else with a `state_dict()`, tensors and
    plain values. `restore` fills all but the plain values in place. Every process of the job must
    make the same calls. Leaving the `with` block without an error saves the last step.
    Each stage of a Pipeline keeps its own state, in a folder such as `stage-0-of-2` in `directory`.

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
        retention = Retention(keep, keep_every, keep_best, best_mode).checked()
        peers = joined().peers()
        storage = DistributedStorage(own_directory(checkpoint_directory(directory)), retention)
        snapshots = (snapshot_every, TorchCutter(storage))
        rules = Rules(every_seconds, retention, TorchSurveyor() if check_finite else None)
        super().__init__(storage, peers, current_loop(), every, *snapshots, rules)


def read_checkpoint(
    directory: str | os.PathLike[str] | None = None,
    *,
    step: int | str | None = None,
    part: str | None = None,
) -> Any:
    """A checkpoint as plain state dicts of whole CPU tensors. It needs no mesh and no other host.

    Args:
      directory: what the Checkpointer was given; by default the manifest's checkpointDir.
      step: a number or "best"; by default the latest that is finite.
      part: a key of the saved state, such as "model", to read that part alone.
    """
    folder = Folder(checkpoint_directory(directory))
    step = choose_step(folder, step)
    with naming_damage(folder, step):
        return _read(folder, step, part)


def _read(folder: Folder, step: int, part: str | None) -> Any:
    saved, files = folder.outline(step), TensorFiles(folder, step, None)
    files.require_whole()
    if part is not None:
        parts = list(saved) if isinstance(saved, dict) else []
        if part not in parts:
            raise ValueError(f"part is {part!r}, but step {step} has the parts {parts}")
        saved = {part: saved[part]}
    places = {n: torch.empty_like(t, device="cpu") for n, t in _state.tensors(saved).items()}
    files.read(places)
    values = _state.filled(saved, places)
    return values if part is None else values[part]
