"""A real GPT-2 of a few thousand weights, wrapped as users wrap it. Import it in .venv-torch."""

import functools
import os

os.environ |= {"USE_HUB_KERNELS": "NO", "HF_HUB_OFFLINE": "1"}

import torch
from peft import LoraConfig, get_peft_model
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

TOKENS = torch.arange(12).reshape(2, 6) * 5 % 37


def gpt(seed=0, **changes):
    """Its vocabulary does not divide over the devices."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 37, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    others = {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
    return GPT2LMHeadModel(GPT2Config(**sizes | others | changes)).eval()


def with_lora(model, **options):
    """The adapter starts away from zero, so that it shows in the logits."""
    usual = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True}
    return get_peft_model(model, LoraConfig(init_lora_weights=False, **usual | options)).eval()


def sharded(model, mesh):
    policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={GPT2Block})
    return SpmdFullyShardedDataParallel(
        model, mesh=mesh, auto_wrap_policy=policy, shard_output=lambda output, mesh: None
    )


def pretrained(folder):
    """`from_pretrained` only warns of a weight that it has made up."""
    model, findings = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(findings.values()), findings
    return model


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(next(model.parameters()).device)).logits.cpu()
