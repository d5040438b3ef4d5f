"""Writing and reading checkpoints, through torch.distributed.checkpoint."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.optim import Optimizer
from torch_xla.experimental.distributed_checkpoint import SPMDLoadPlanner, SPMDSavePlanner

from spmd.checkpoints.background import Background, begin_together
from spmd.loop.steps import DataOrder
from spmd.peers.group import Peers
from spmd.torch import _internals, _state
from spmd.torch._folder import Folder, encode

# Each host would print these at its first save. They are about the libraries' own code.
warnings.filterwarnings("ignore", "Using a non-tuple sequence", module=r"torch_xla\.distributed")
warnings.filterwarnings("ignore", "TypedStorage is", module=r"torch\.distributed\.checkpoint")


class _Held(NamedTuple):
    """It refers to the live tensors, because a copy at every step would double their memory."""

    values: Any
    random_seed: int
    changes: Callable[[], list[int]]
    changes_then: list[int]


class DistributedStorage:
    def __init__(self, directory: str, keep: int | None, peers: Peers) -> None:
        self._folder, self._keep, self._peers = Folder(directory), keep, peers
        self.folder = self._folder.path
        # A group of its own, since the writing thread's collectives would mix with the script's.
        self._group = dist.new_group(backend="gloo")
        self._writer: Background | None = None
        self._updates: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._has_held = False

    def latest_step(self) -> int | None:
        return max(self._folder.steps(), default=None)

    def read_order(self, step: int) -> DataOrder | None:
        order: DataOrder | None = self._folder.notes(step)["order"]
        return order

    def read(self, step: int, like: Any) -> Any:
        saved = self._folder.outline(step)
        _compute_everything()
        places = _state.places_to_load(like, saved, self.folder / str(step))
        _compute_everything()
        load(
            dict(places),
            checkpoint_id=self._folder.tensors(step),
            planner=SPMDLoadPlanner(),
            process_group=self._group,
        )
        state = _state.load(like, _state.filled(saved, places))
        torch_xla.sync()
        xm.set_rng_state(self._folder.notes(step)["random_seed"])
        return state

    def hold(self, state: Any) -> _Held:
        # At every step and not just when a save is due, because each sync moves the random seed on.
        torch_xla.sync()
        values = _state.plain(state)
        if not self._has_held:
            encode(_state.outline(values))  # A state that cannot be saved fails at its first step.
            self._has_held = True
        tensors = list(_state.tensors(values).values())
        optimizers = [x for x in _state.leaves(state).values() if isinstance(x, Optimizer)]
        for optimizer in optimizers:
            if optimizer not in self._updates:
                self._updates[optimizer] = 0
                optimizer.register_step_post_hook(self._count_update)

        def changes() -> list[int]:
            # An optimizer that writes through `.data` leaves its tensors' versions alone.
            versions = [tensor._version for tensor in tensors if not tensor.is_inference()]
            return versions + [self._updates[optimizer] for optimizer in optimizers]

        return _Held(values, xm.get_rng_state(), changes, changes())

    def _count_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._updates[optimizer] += 1

    def is_intact(self, held: _Held) -> bool:
        return held.changes() == held.changes_then

    def start_writing(self, step: int, held: _Held, order: DataOrder | None) -> None:
        self.finish_writing()
        outline = encode(_state.outline(held.values))
        xm.wait_device_ops()  # For the step that `hold` set going.
        shards = _internals.copy_to_host(_state.tensors(held.values))
        begin_together(lambda: self._folder.begin(step, outline), step, self._peers)
        notes = {"order": order, "random_seed": held.random_seed}
        self._writer = Background(lambda: self._write(step, shards, notes))

    def _write(self, step: int, shards: dict[str, Any], notes: Any) -> None:
        try:
            # It returns once every host's files are written.
            save(
                shards,
                checkpoint_id=self._folder.tensors(step),
                planner=_SavePlanner(),
                process_group=self._group,
            )
            if self._peers.leads:
                self._folder.commit(step, notes, self._keep)
        except BaseException as error:  # A CheckpointException is not an Exception.
            raise OSError(f"could not write {self.folder / str(step)}: {error}") from error

    def is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_running()

    def finish_writing(self) -> None:
        if self._writer is not None:
            error, self._writer = self._writer.wait(), None
            self._peers.any("a checkpoint's commit", False, error)


def _compute_everything() -> None:
    """A tensor has no shards until it is computed, and asking for them sooner is an error."""
    torch_xla.sync()
    xm.wait_device_ops()


class _SavePlanner(SPMDSavePlanner):  # type: ignore[misc]
    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        """torch_xla's has an older signature, which PyTorch warns about at every save."""
        super().set_up_planner(state_dict, is_coordinator)

    def create_local_plan(self) -> SavePlan:
        """Given two copies of a shard by one host, torch_xla's planner silently saves neither.

        A host has such copies whenever a mesh axis that does not split the tensor runs through it.
        """
        plan: SavePlan = super().create_local_plan()
        return replace(plan, items=list({item.index: item for item in plan.items}.values()))
