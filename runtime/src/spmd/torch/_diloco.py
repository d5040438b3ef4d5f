"""DiLoCo for a PyTorch model, whose weights change in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch_xla
from torch import Tensor, nn

from spmd.islands import means
from spmd.islands.current import require_copies
from spmd.islands.diloco import Leaves, Outer, Recipe, Rule, Stepper
from spmd.torch import _internals, _state
from spmd.torch._means import start_mean, unwrapped
from spmd.torch._storage import compute_everything


class DiLoCo:
    """Each island trains alone for `every` steps, and then all take one outer step together.

    Make it once the model is sharded, and keep it among what is checkpointed. Every process of
    every island must make the same calls. Without islands, the whole job is the one island.

    Args:
      weights: a model, or tensors, with the same values on every island. Frozen parameters are
        left out, as are a model's buffers.
      every: local steps between exchanges.
      learning_rate, momentum: of the outer step, which is SGD with Nesterov's momentum.
      overlap: local steps that run during an exchange, before its result is applied.
      bfloat16: send the change in bfloat16.
    """

    def __init__(
        self,
        weights: nn.Module | Mapping[str, Tensor] | Iterable[Tensor],
        *,
        every: int,
        learning_rate: float = 0.7,
        momentum: float = 0.9,
        overlap: int = 0,
        bfloat16: bool = False,
    ) -> None:
        require_copies("DiLoCo")
        recipe = Recipe(every, learning_rate, momentum, overlap, bfloat16)
        self._stepper, self._weights = Stepper(recipe, _Backend()), _trained(weights)
        self._outer: Outer = self._stepper.begin(self._weights)

    def resume(self) -> None:
        """Call it after `restore`. It starts again an exchange that was in flight at the save."""
        self._stepper.resume(self._outer)

    def step(self) -> None:
        """Call it after each step of the optimizer, before `save`."""
        self._stepper.step(self._weights, self._outer)

    def finish(self) -> None:
        """Give every island the plain mean of their weights, with the same bits on each."""
        self._stepper.finish(self._weights, self._outer)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self._outer))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for field, own in self.state_dict().items():
            if not isinstance(own, dict):
                setattr(self._outer, field, state[field])
                continue
            for name, tensor in own.items():
                if state[field][name] is not tensor:  # A sharded one is read in place.
                    tensor.copy_(state[field][name])


def _trained(weights: Any) -> Leaves:
    if isinstance(weights, nn.Module):
        weights = {k: x for k, x in _state.plain(weights).items() if isinstance(x, nn.Parameter)}
    elif not isinstance(weights, Mapping):
        weights = [weights] if torch.is_tensor(weights) else list(weights)
    trained: dict[int, tuple[str, Tensor]] = {}
    for name, leaf in _state.leaves(weights).items():
        if not torch.is_tensor(leaf):
            raise TypeError(
                f"weights has a {type(leaf).__name__} at {name}; use a model or tensors"
            )
        if leaf.requires_grad or not isinstance(leaf, nn.Parameter):
            means.require_floats(name, leaf)
            trained.setdefault(id(unwrapped(leaf)), (name, unwrapped(leaf)))  # Tied ones are one.
    return dict(trained.values())


class _Backend:
    def zeros(self, like: Leaves, *, bfloat16: bool = False) -> Leaves:
        def zeros(leaf: Tensor) -> Tensor:
            dtype = torch.bfloat16 if bfloat16 else torch.promote_types(leaf.dtype, torch.float32)
            if leaf.device.type != "xla":
                return torch.zeros_like(leaf, dtype=dtype)
            return _internals.zeros_split_like(leaf, dtype)

        torch_xla.sync()
        return {name: zeros(leaf) for name, leaf in like.items()}

    @torch.no_grad()
    def each(self, rule: Rule, inputs: Sequence[Leaves], into: Sequence[Leaves]) -> list[Leaves]:
        # A program of its own. Otherwise the script's whole step would be compiled once more.
        torch_xla.sync()
        for name in into[0]:
            _overwrite([x[name] for x in into], rule(_cast, *(x[name] for x in inputs)))
        compute_everything()
        return list(into)

    def start_mean(self, leaves: Leaves, label: str) -> Callable[[], Leaves]:
        return start_mean(leaves, label) if means.has_islands() else lambda: leaves


def _overwrite(places: list[Tensor], results: Sequence[Tensor]) -> None:
    for place, result in zip(places, results):
        if result is not place:
            place.copy_(result)


def _cast(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.to(like.dtype)
