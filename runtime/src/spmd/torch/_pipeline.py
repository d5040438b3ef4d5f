"""A model in stages, one to an island, under a schedule of `torch.distributed.pipelining`."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla.distributed.spmd as xs
from torch import nn
from torch.utils import _pytree

from spmd.arguments import whole_number
from spmd.errors import DisagreementError
from spmd.islands.cargo import as_bytes
from spmd.islands.current import become_stages
from spmd.layout.stages import Timetable, check_microbatches
from spmd.loop.current import current_loop
from spmd.rows.across import settings_of_order
from spmd.rows.placing import Spec, spec_of
from spmd.rows.shares import Shares
from spmd.torch._crossing import Crossing
from spmd.torch._data import specs_by_path
from spmd.torch._means import unwrapped
from spmd.torch._stage import Microbatch, Stage, described, own_random_numbers
from spmd.torch._start import joined
from spmd.torch._storage import compute_everything

# For one module on each island, and for several. The first of each is the default.
_SINGLE, _LOOPED = ("1F1B", "GPipe"), ("Interleaved1F1B", "LoopedBFS")


class Pipeline:
    """Makes island i stage i of one model. The loss and the gradients are the whole model's.

    Make it before any Loader or Checkpointer. A Loader then gives every stage the whole batch, and
    a Checkpointer keeps each stage's own state. Every process of every island must make the same
    calls. Without islands, the job is one stage.

    Args:
      module: this island's part of the model. It returns a tensor or a tuple of them, which are
        the next part's arguments. With a list of parts, the model goes round the islands once for
        each, so island i of n has the stages i, i + n and so on.
      mesh: this island's, which must be like the others'.
      microbatches: the number of parts that each batch is cut into.
      loss_fn: called as `loss_fn(output, target)` on the last stage. It returns a loss for each
        row, or several, such as one for each token.
      schedule: "1F1B" or "GPipe"; for a list of parts, "Interleaved1F1B" or "LoopedBFS".
      batch_axes: the mesh axes that split the rows, as for the Loader; by default the first.
      specs: a partition spec for the tensors that `module` returns, or a list with one for each,
        to split other dimensions too.
    """

    def __init__(
        self,
        module: nn.Module | Sequence[nn.Module],
        mesh: xs.Mesh,
        *,
        microbatches: int,
        loss_fn: Callable[[Any, Any], torch.Tensor],
        schedule: str | None = None,
        batch_axes: str | Sequence[str] | None = None,
        specs: Any = None,
    ) -> None:
        modules = [module] if isinstance(module, nn.Module) else list(module)
        if not modules or not all(isinstance(one, nn.Module) for one in modules):
            raise TypeError(f"module is {module!r:.60}; use an nn.Module, or a list of them")
        names = _LOOPED if len(modules) > 1 else _SINGLE
        if (schedule := schedule or names[0]) not in names:
            raise ValueError(
                f"schedule is {schedule!r}; use {' or '.join(_SINGLE)} for one module on each "
                f"island, and {' or '.join(_LOOPED)} for a list of several"
            )
        self._count, self._loss_fn = whole_number("microbatches", microbatches, 1), loss_fn
        self._stages = stages = become_stages(joined().peers())
        self._crossing, self._specs = Crossing(mesh), specs_by_path(specs)
        layout = self._crossing.backend.mesh
        self._shares = Shares(layout, batch_axes, joined().process)
        Timetable(stages.count, self._count, len(modules)).check_batch(None)
        if self._count < stages.count:
            raise ValueError(
                f"microbatches is {self._count}, and PyTorch's schedules need one for each of the "
                f"{stages.count} stages; use {stages.count} or more"
            )
        settings = {"schedule": schedule, "microbatches": self._count, "mesh": layout}
        settings |= {"batch_axes": self._shares.axes, "the number of modules": len(modules)}
        settings["which host has which part of the mesh"] = zlib.crc32(layout.processes.tobytes())
        joined().peers().agree("a Pipeline", settings)
        stages.agree("a Pipeline", settings)
        total = stages.count * len(modules)
        self._own = [
            Stage(one, index, total, stages, self._crossing, self._spec_of_output)
            for one, index in zip(modules, range(stages.index, total, stages.count))
        ]
        self._schedule = _made(schedule, self._own, self._count)

    def step(self, *inputs: Any, target: Any = None, mask: Any, **keywords: Any) -> float:
        """Runs a batch forward and backward, and adds to `.grad`. Every stage gets the loss.

        The loss is the mean of `loss_fn`'s values, weighted by `mask`. Every stage passes the same
        batch: the first is given `inputs`, the last `target`, and all the `keywords`. Each tensor
        in them is cut by rows.
        """
        if not torch.is_grad_enabled():
            raise RuntimeError("step() needs gradients, which are turned off; use evaluate()")
        return self._run("step", self._schedule.step, (inputs, keywords, target, mask))

    def evaluate(self, *inputs: Any, target: Any = None, mask: Any, **keywords: Any) -> float:
        """As `step`, with no backward pass. It does not call the module's `eval()`."""
        with torch.no_grad():
            return self._run("evaluate", self._schedule.eval, (inputs, keywords, target, mask))

    def sum(self, number: Any) -> float:
        """The sum of every island's number, such as the square of its gradients' norm."""
        return float(sum(self._stages.share("pipeline.sum()", float(number))))

    def _run(self, name: str, run: Callable[..., object], batch: tuple[Any, ...]) -> float:
        batch = _pytree.tree_map(unwrapped, batch)
        self._stages.agree(f"pipeline.{name}()", _settings_of(batch))
        microbatches, checksum = self._cut(batch)
        for stage in self._own:
            stage.microbatches = microbatches
        with self._stages.passing_parcels(), own_random_numbers(self._stages.index):
            # The schedule would cut the batch into runs of rows, which lie on only some devices.
            run(target=torch.arange(self._count))
        losses = self._own[-1].losses
        loss = torch.stack(losses).sum().item() if losses else None
        for stage in self._own:
            stage.microbatches, stage.losses = [], []
        said = self._stages.share(f"the end of pipeline.{name}()", [loss, checksum])
        if any(theirs != checksum for _, theirs in said):
            raise DisagreementError(
                "the stages were given different targets or masks; give each the same batch, in "
                "the same order, and draw no random number that differs between islands"
            )
        return float(said[-1][0])

    def _cut(self, batch: tuple[Any, ...]) -> tuple[list[Microbatch], int]:
        """Each has some rows of every data shard, so no row leaves its device.

        With them comes a checksum of the target and the mask. Inputs may be augmented at random.
        """
        leaves, nesting = _pytree.tree_flatten(batch)
        shards, count = self._shares.count, self._count
        check_microbatches(rows := _rows_of(leaves, batch[-1]), count, shards)

        def pieces(leaf: Any) -> list[Any]:
            if not torch.is_tensor(leaf) or not leaf.dim():
                return [leaf] * count
            blocks = leaf.reshape(shards, count, rows // (shards * count), *leaf.shape[1:])
            cut = (blocks[:, number].flatten(0, 1) for number in range(count))
            return [self._crossing.marked(piece, (self._shares.axes,)) for piece in cut]

        cut = [nesting.unflatten(each) for each in zip(*map(pieces, leaves))]
        total = rows if batch[-1] is None else batch[-1].float().sum().clamp(min=1e-30)
        compute_everything()
        microbatches = [
            Microbatch(inputs, keywords, functools.partial(self._loss, target, mask, total, rows))
            for inputs, keywords, target, mask in cut
        ]
        return microbatches, self._checksum([(target, mask) for _, _, target, mask in cut])

    def _checksum(self, values: Any) -> int:
        """Over all of this island's hosts."""
        if self._stages.count == 1:
            return 0
        tensors = (leaf for leaf in _pytree.tree_leaves(values) if torch.is_tensor(leaf))
        own = 0
        for tile in self._crossing.own_tiles([one for one in tensors if one.dim()]):
            own = zlib.crc32(as_bytes(tile), own)
        hosts = joined().peers().settle("a batch's checksum", own, lambda each: [*each.values()])
        return zlib.crc32(str(hosts).encode())

    def _loss(self, target: Any, mask: Any, total: Any, rows: int, output: Any) -> torch.Tensor:
        losses: torch.Tensor = self._loss_fn(_pytree.tree_map(unwrapped, output), target)
        lead = (rows // self._count,) if mask is None else tuple(mask.shape)
        if not torch.is_tensor(losses) or tuple(losses.shape[: len(lead)]) != lead:
            raise ValueError(
                f"loss_fn returned {described(losses)}, and its shape must begin with "
                f"{list(lead)}, so that padding can be left out; pass reduction='none', and undo "
                "any flattening, as with .view_as(target)"
            )
        losses = losses.to(torch.promote_types(losses.dtype, torch.float32))
        losses = losses.reshape(*lead, -1).mean(-1)
        if mask is not None:
            losses = torch.where(mask != 0, losses * mask, 0)
        part: torch.Tensor = losses.sum() / total
        return part

    def _spec_of_output(self, position: int, shape: tuple[int, ...]) -> Spec:
        """One that has no rows to split, such as an auxiliary loss, is whole on every device."""
        is_stated = (position,) in self._specs or (bool(shape) and () in self._specs)
        if not is_stated and (not shape or shape[0] % self._shares.count):
            return ()
        return spec_of((position,), shape, self._specs, self._shares, "output")


def _made(name: str, stages: list[Stage], microbatches: int) -> Any:
    # It takes a second to import, which other scripts need not pay.
    from torch.distributed.pipelining.schedules import get_schedule_class

    # A stage works out its own loss, in the forward's program. With none, no backward is scheduled.
    options = {"loss_fn": lambda *_: None, "scale_grads": False}
    own = stages if name in _LOOPED else stages[0]
    return get_schedule_class(name)(own, microbatches, **options)


def _settings_of(batch: tuple[Any, ...]) -> dict[str, object]:
    names = ("the inputs", "the keywords", "the target", "the mask")
    settings: dict[str, object] = {
        name: ", ".join(described(leaf) for leaf in _pytree.tree_leaves(part))
        for name, part in zip(names, batch)
    }
    if source := current_loop().latest_pass:
        settings["their data's step"] = source.step
        settings |= settings_of_order(source.order)
    return settings


def _rows_of(leaves: list[Any], mask: Any) -> int:
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.dim()]
    rows = {len(tensor) for tensor in tensors}
    if len(rows) != 1 or any(tensor.device.type != "xla" for tensor in tensors):
        raise ValueError(
            f"the batch is ({', '.join(map(described, leaves))}); pass tensors on the XLA device "
            "that all have the same number of rows, as a Loader gives, and keep any other in the "
            "module"
        )
    if mask is not None and not (torch.is_tensor(mask) and mask.dim()):
        raise TypeError(f"mask is {described(mask)}; use the Loader's, or None")
    if any(tensor.requires_grad for tensor in tensors):
        raise ValueError(
            "a tensor in the batch needs a gradient, which a Pipeline would not give it; compute "
            "it inside a stage's module, or detach it"
        )
    return rows.pop()
