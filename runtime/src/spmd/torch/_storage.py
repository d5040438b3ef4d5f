"""A PyTorch state on its way to a checkpoint, and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
from torch.optim import Optimizer

from spmd.checkpoints.leaves import another_model, checksum, fingerprint, refuse_casts
from spmd.checkpoints.reading import Read
from spmd.checkpoints.retention import Retention
from spmd.checkpoints.writer import Team
from spmd.loop.steps import DataOrder
from spmd.torch import _internals, _outline, _state
from spmd.torch._folder import Folder
from spmd.torch._tensors import TensorFiles


class _Held(NamedTuple):
    """It refers to the live tensors, because a copy at every step would double their memory."""

    values: Any
    random_seed: int
    changes: Callable[[], list[int]]
    changes_then: list[int]


class _Packed(NamedTuple):
    outline: Any
    encoded: bytes
    shards: dict[str, Any]
    random_seed: int


class DistributedStorage:
    def __init__(self, directory: str, retention: Retention | None = None) -> None:
        self.folder = Folder(directory, retention)
        # A group of its own, since the writing thread's collectives would mix with the script's.
        self.group = dist.new_group(backend="gloo")
        self._updates: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()

    def read(self, step: int, like: Any, allow_cast: bool) -> Read:
        # First, because the other hosts' devices may need this one's, whatever it finds.
        compute_everything()
        place, files = self.folder.place(step), TensorFiles(self.folder, step, self.group)
        if not self.folder.looks_ours(step):
            raise another_model(place, ["no Checkpointer saved it"])
        saved, notes = self.folder.outline(step), self.folder.notes(step)
        files.require_whole()
        places = _state.places_to_load(like, saved, place)
        if not allow_cast:
            refuse_casts(place, _state.lossy_casts(saved, places))

        def put_in_place() -> Any:
            compute_everything()
            files.read(places)
            state = _state.load(like, _state.filled(saved, places), allow_cast)
            torch_xla.sync()
            seeds = notes.get("random_seeds", [])
            has_own = len(seeds) == dist.get_world_size()
            xm.set_rng_state(seeds[dist.get_rank()] if has_own else notes["random_seed"])
            return state

        return Read(notes["order"], put_in_place)

    def hold(self, state: Any) -> _Held:
        # At every step and not just when a save is due, because each sync moves the random seed on.
        torch_xla.sync()
        values = _state.plain(state)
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

    def pack(self, held: _Held) -> _Packed:
        outline = _state.outline(held.values)
        encoded = _outline.encode(outline)
        xm.wait_device_ops()  # For the step that `hold` set going.
        shards = _internals.copy_to_host(_state.tensors(held.values))
        return _Packed(outline, encoded, shards, held.random_seed)

    def fingerprints(self, packed: _Packed) -> dict[str, str]:
        leaves = _state.leaves(packed.outline)
        return {name: _fingerprint(leaf, packed.shards.get(name)) for name, leaf in leaves.items()}

    def start_writing(
        self, step: int, packed: _Packed, order: DataOrder | None, team: Team
    ) -> Callable[[], None]:
        def write() -> None:
            seeds = [None] * dist.get_world_size()
            dist.all_gather_object(seeds, packed.random_seed, self.group)
            TensorFiles(self.folder, step, self.group).write(packed.shards, team.give_up)
            team.meet()
            if dist.get_rank() == 0:
                team.before_commit()
                each = {"random_seeds": seeds} if len(set(seeds)) > 1 else {}
                notes = {"order": order, "random_seed": packed.random_seed, **each}
                self.folder.commit(step, packed.encoded, notes)

        return write


def compute_everything() -> None:
    """A tensor has no shards until it is computed, and asking for them sooner is an error."""
    torch_xla.sync()
    xm.wait_device_ops()


def _fingerprint(leaf: Any, copy: Any) -> str:
    """`copy` is what this host has of a tensor: all of it, or its shards."""
    if not isinstance(leaf, torch.Tensor):
        # A set's order differs from one process to the next.
        return fingerprint(sorted(map(ascii, leaf)) if isinstance(leaf, set) else leaf)
    kind = f"{leaf.dtype}{list(leaf.shape)}"
    if not isinstance(copy, torch.Tensor):
        return f"{kind} on the mesh"
    if copy.dim() == 0:
        return fingerprint(copy.item())
    flat = copy.resolve_conj().contiguous().as_strided([copy.numel()], [1])
    return f"{kind} with checksum {checksum(flat.view(torch.uint8).numpy())}"
