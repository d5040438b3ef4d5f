"""A model, sharded or not, as the files that Hugging Face's `from_pretrained` reads."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from spmd.checkpoints.export_plan import FILE_BYTES
from spmd.checkpoints.exporting import Model, export, small_files
from spmd.checkpoints.listing import named_directory
from spmd.checkpoints.stages.checkpointer import own_directory
from spmd.torch import _state
from spmd.torch._folder import Folder
from spmd.torch._start import joined
from spmd.torch._storage import compute_everything
from spmd.torch._weights import Weight, weights_of


def export_safetensors(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    merge: bool = False,
    config: Any = None,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    max_file_bytes: int = FILE_BYTES,
) -> None:
    """Write a model for `from_pretrained`. Every host must call it, and none holds it whole.

    It replaces an earlier export in the folder, and refuses to replace anything else.
    Each stage of a Pipeline writes to a folder of its own in `folder`, such as `stage-0-of-2`.

    Args:
      model: a module, which may be wrapped by FSDPv2 and by PEFT, or a dict of tensors.
      folder: a folder or bucket that all hosts share.
      merge: for a PEFT model, write the whole model with the adapter merged into its weights, and
        not the adapter alone. The model itself does not change.
      config: a dict or a transformers config, for `config.json`; by default the model's own.
      tokenizer: a transformers tokenizer or processor, to be saved beside the weights.
      dtype: what to cast floating-point tensors to; by default each keeps its own.
      max_file_bytes: the most that the tensors of one file take. A host holds one file at a time.
    """
    from safetensors.torch import save

    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype is {dtype!r}; use a floating-point one, such as torch.bfloat16")
    store = Folder(own_directory(named_directory("folder", folder)))

    def dtype_of(weight: Weight) -> torch.dtype:
        return dtype if dtype and weight.like.is_floating_point() else weight.like.dtype

    def describe() -> Model:
        compute_everything()
        weights, configs = _contents(bare, merge, config, dtype)
        for each in set(map(dtype_of, weights.values())):  # Before an earlier export is removed.
            save({"": torch.empty(1, dtype=each)})

        def gather(names: list[str], is_mine: bool) -> dict[str, Tensor]:
            tensors = {}
            for name in names:
                whole = weights[name].fetch()  # It needs every host's devices.
                if is_mine:
                    tensors[name] = whole.to(dtype_of(weights[name])).contiguous()
            return tensors

        sizes = {name: w.like.numel() * dtype_of(w).itemsize for name, w in weights.items()}
        return Model(sizes, gather, save, small_files(configs[0], tokenizer, *configs[1:]))

    with _without_wrappers(model) as bare, torch.no_grad():
        export(store, joined().peers(), describe, max_file_bytes)


def _contents(
    model: Any, merge: bool, config: Any, dtype: torch.dtype | None
) -> tuple[dict[str, Weight], list[Any]]:
    """The weights, and the configurations that go with them, that for `config.json` first."""
    if getattr(model, "peft_config", None):
        from spmd.torch import _adapters

        if not merge:
            weights, adapter_config = _adapters.adapter_of(model)
            return weights, [config, adapter_config]
        model, weights = _adapters.merged(model)
    elif merge:
        raise ValueError("merge is True, but the model has no PEFT adapter; leave merge out")
    else:
        weights = weights_of(model)
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return weights, [config]
    generation = model.generation_config if _can_generate(model) else None
    if config is None:
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        config.dtype = str(dtype or next(model.parameters()).dtype).removeprefix("torch.")
        _settle_tie(model, weights, config)
    return weights, [config, generation]


def _can_generate(model: Any) -> bool:
    return bool(hasattr(model, "can_generate") and model.can_generate())


def _settle_tie(model: Any, weights: dict[str, Weight], config: Any) -> None:
    """Leaves out a head that is still the embedding, and unties one that no longer is.

    The config cannot be trusted: `to("xla")` gives each module a parameter of its own, and the
    two then train apart. So does a merge into only one of them.
    """
    configs = [config, config.get_text_config()]
    if not any(getattr(each, "tie_word_embeddings", False) for each in configs):
        return
    names = {id(module): f"{name}.weight" for name, module in model.named_modules()}
    head = names.get(id(model.get_output_embeddings()), "")
    if head not in weights or (source := names[id(model.get_input_embeddings())]) not in weights:
        return
    if torch.equal(weights[head].fetch(), weights[source].fetch()):
        if head in (model._tied_weights_keys or ()):
            del weights[head]
    elif not config.is_encoder_decoder:  # T5 also scales its outputs by this setting.
        for each in configs:
            each.tie_word_embeddings = False


@contextmanager
def _without_wrappers(model: Any) -> Iterator[Any]:
    """PEFT and transformers go by modules' names and classes, which the wrappers change."""
    swapped: list[tuple[nn.Module, str, nn.Module]] = []

    def bare(module: nn.Module) -> nn.Module:
        for name, child in list(module.named_children()):
            if name in _state.WRAPPERS:
                return bare(child)
            if (inner := bare(child)) is not child:
                swapped.append((module, name, child))
                module._modules[name] = inner
        return module

    try:
        yield bare(model) if isinstance(model, nn.Module) else model
    finally:
        for parent, name, wrapper in swapped:
            parent._modules[name] = wrapper
