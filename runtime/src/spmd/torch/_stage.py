"""One stage, with the methods that the schedules of `torch.distributed.pipelining` call.

PyTorch's own stage hands a schedule sends and receives to run on a process group. This one hands it
none. It receives just before it computes, and sends just after. A send never waits, so any order in
which each microbatch's work follows what it needs is free of deadlock.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch_xla.core.xla_model as xm
from torch import nn

from spmd.islands.stages import Stages
from spmd.rows.placing import Spec
from spmd.torch._crossing import Crossing, Item
from spmd.torch._means import split_like_parameters, unwrapped
from spmd.torch._storage import compute_everything


class Microbatch(NamedTuple):
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]
    # From the last stage's output, this microbatch's part of the batch's loss.
    loss: Callable[[Any], torch.Tensor]


class Stage:
    """Each forward and each backward is one XLA program, which every microbatch reuses."""

    def __init__(
        self,
        module: nn.Module,
        index: int,
        count: int,
        stages: Stages,
        crossing: Crossing,
        spec_of: Callable[[int, tuple[int, ...]], Spec],
    ) -> None:
        self._module, self._stages = module, stages
        self._crossing, self._spec_of = crossing, spec_of
        self.microbatches: list[Microbatch] = []
        self.losses: list[torch.Tensor] = []
        # By microbatch, from its forward until its backward: what came in, and what went out.
        self._in_flight: dict[int, tuple[list[Item], list[Any]]] = {}
        # A schedule reads or sets the rest.
        self.stage_index, self.num_stages = index, count
        self.group_rank, self.group_size = stages.index, stages.count
        self.is_first, self.is_last = index == 0, index == count - 1
        self.has_backward = True
        self.output_chunks = [()]

    def forward_one_chunk(self, number: int, *_: object) -> None:
        inputs, keywords, loss = self.microbatches[number]
        received = [] if self.is_first else self._receive(-1, f"activations {number}")
        if not self.is_first:
            inputs = tuple(map(_as_input, received))
        try:
            output = self._module(*inputs, **keywords)
        except Exception as error:
            given, said = ", ".join(map(described, inputs)), f"{type(error).__name__}: {error}"
            raise RuntimeError(f"stage {self.stage_index} failed on ({given}): {said}") from error
        outputs = [loss(output)] if self.is_last else self._checked(output)
        del output  # Or the program would have to keep it.
        if self.has_backward:
            self._in_flight[number] = received, outputs
        if self.is_last:
            self.losses.append(outputs[0].detach())
            compute_everything()
            return
        specs = [() if x is None else self._spec_of(i, (*x.shape,)) for i, x in enumerate(outputs)]
        self._send(+1, f"activations {number}", list(map(self._crossing.item, outputs, specs)))

    def backward_one_chunk(self, number: int, **_: object) -> None:
        if not self.has_backward:
            return
        received, outputs = self._in_flight.pop(number)
        if self.is_last:
            gradients = [torch.ones_like(outputs[0]) if outputs[0].requires_grad else None]
        else:
            gradients = [item.tensor for item in self._receive(+1, f"gradients {number}")]
        if pairs := [pair for pair in zip(outputs, gradients) if pair[1] is not None]:
            torch.autograd.backward(*zip(*pairs))
        del outputs, gradients, pairs
        split_like_parameters(self._module.parameters())
        if self.is_first:
            compute_everything()
            return
        items = [self._crossing.item(_take_gradient(one), one.spec) for one in received]
        self._send(-1, f"gradients {number}", items)

    def clear_runtime_states(self) -> None:
        self._in_flight, self.losses = {}, []

    def _nothing(self, *_: object, **__: object) -> list[Any]:
        return []

    get_fwd_recv_ops = get_fwd_send_ops = get_bwd_recv_ops = get_bwd_send_ops = _nothing
    _get_init_p2p_neighbors_ops = _prepare_forward_infra = _prepare_backward_infra = _nothing
    scale_grads = _nothing

    def _checked(self, output: Any) -> list[Any]:
        outputs = list(map(unwrapped, output if isinstance(output, (tuple, list)) else [output]))
        for one in outputs:
            if one is not None and not (torch.is_tensor(one) and one.device.type == "xla"):
                among = " among its outputs" if isinstance(output, (tuple, list)) else ""
                raise TypeError(
                    f"stage {self.stage_index} returned {described(one)}{among}; between stages, "
                    "use a tensor on the XLA device, or one flat tuple of them"
                )
        return outputs

    def _send(self, way: int, what: str, items: list[Item]) -> None:
        compute_everything()
        to, parcel = self.stage_index + way, self._crossing.pack(items)
        self._stages.send(to % self.group_size, f"{what} for stage {to}", parcel)

    def _receive(self, way: int, what: str) -> list[Item]:
        island = (self.stage_index + way) % self.group_size
        parcel = self._stages.receive(island, f"{what} for stage {self.stage_index}")
        return self._crossing.unpack(parcel)


def described(value: Any) -> str:
    if not torch.is_tensor(value):
        return "None" if value is None else f"a {type(value).__name__}"
    place = "" if value.device.type == "xla" else f" on the {value.device.type.upper()}"
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{place}"


@contextmanager
def own_random_numbers(island: int) -> Iterator[None]:
    """Stages with one seed would drop the same units. What the script draws must stay alike."""
    seed = xm.get_rng_state()
    xm.set_rng_state(random.Random(f"{seed} on island {island}").getrandbits(63))
    yield
    xm.set_rng_state(seed)
    compute_everything()  # It moves the seed on.


def _as_input(item: Item) -> Any:
    """A copy, since a module may change its input in place, which a leaf does not allow."""
    return item.tensor.requires_grad_().clone() if item.needs_gradient else item.tensor


def _take_gradient(item: Item) -> Any:
    if not item.needs_gradient:
        return None
    gradient, item.tensor.grad = item.tensor.grad, None
    return gradient
