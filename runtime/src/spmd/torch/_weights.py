"""The tensors of an export, which come to the host one at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from spmd.torch import _state


class Weight(NamedTuple):
    # It has the shape and the dtype.
    like: Tensor
    # A whole copy on the CPU. All hosts must call it together.
    fetch: Callable[[], Tensor]


def copy_whole(tensor: Tensor) -> Tensor:
    """A copy even of a CPU tensor, since safetensors refuses two names for one memory."""
    return tensor.detach().to("cpu", copy=True)


def weights_of(model: Any) -> dict[str, Weight]:
    """Of a module, or of any nest of modules and tensors."""
    leaves = _state.leaves(_state.plain(model))
    for name, leaf in leaves.items():
        if not isinstance(leaf, Tensor) or leaf.is_meta:
            what = "a meta tensor" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
            raise TypeError(
                f"{name} is {what}, which safetensors cannot hold; export the model alone, or a "
                "dict of its tensors"
            )
    return {name: Weight(leaf, partial(copy_whole, leaf)) for name, leaf in leaves.items()}
