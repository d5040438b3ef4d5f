"""What is exported of a PEFT model. PEFT itself chooses an adapter's tensors, and merges them."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from spmd.torch._weights import Weight, copy_whole, weights_of
from spmd.wording import name_some

_log = logging.getLogger("spmd")


def adapter_of(model: Any) -> tuple[dict[str, Weight], Any]:
    """The active adapter's weights, and its config."""
    active = getattr(model, "active_adapters", list(model.peft_config))
    names = active() if callable(active) else active  # A method, in transformers.
    if len(names) != 1:
        raise ValueError(
            f"the adapters {names} are active, and a folder holds one; choose it with "
            "set_adapter(), or pass merge=True"
        )
    config = copy.deepcopy(model.peft_config[names[0]])
    config.inference_mode = True
    tensors = get_peft_model_state_dict(model, model.state_dict(keep_vars=True), names[0])
    exported = set(map(id, tensors.values()))
    lost = [n for n, p in model.named_parameters() if p.requires_grad and id(p) not in exported]
    if lost and not config.is_prompt_learning:
        _log.warning(
            "the adapter leaves out %s, which can be trained; list such modules in the adapter's "
            "modules_to_save, or pass merge=True",
            name_some(lost),
        )
    prefix = "" if isinstance(model, PeftModel) else "base_model.model."
    return weights_of({prefix + name: tensor for name, tensor in tensors.items()}), config


def merged(model: Any) -> tuple[Any, dict[str, Weight]]:
    """The base model, and the weights that `merge_and_unload` would leave in it."""
    if any(config.is_prompt_learning for config in model.peft_config.values()):
        raise ValueError("a learned prompt cannot be merged into weights; leave merge out")
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    layers = dict(_adapted_layers(base, ""))
    inside = tuple(layers)
    weights = {n: weight for n, weight in weights_of(base).items() if not n.startswith(inside)}
    last_merged = lru_cache(maxsize=1)(_merged_copy)  # A bias follows its weight.

    def fetch(layer: nn.Module, name: str) -> Tensor:
        return last_merged(layer)[name]

    for prefix, layer in layers.items():
        for name, like in _original(layer).state_dict().items():
            weights[prefix + name] = Weight(like, partial(fetch, layer, name))
    return base, weights


def _adapted_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, (BaseTunerLayer, AuxiliaryTrainingWrapper)):
            yield f"{prefix}{name}.", child
        else:
            yield from _adapted_layers(child, f"{prefix}{name}.")


def _original(layer: Any) -> Any:
    if isinstance(layer, AuxiliaryTrainingWrapper):
        return _original(layer.original_module)
    return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer


def _merged_copy(layer: Any) -> dict[str, Tensor]:
    """The merge is done on a copy of this one layer, on the CPU."""
    copies: dict[int, Any] = {id(b): copy_whole(b) for b in layer.buffers()}
    copies |= {id(p): nn.Parameter(copy_whole(p), False) for p in layer.parameters()}
    twin = copy.deepcopy(layer, copies)
    if hasattr(twin, "unload_and_optionally_merge_module"):
        twin = twin.unload_and_optionally_merge_module(True, False, None)
    else:
        twin.merge()
    return dict(_original(twin).state_dict())
