"""What both LoRA examples share: their options, their text, and the sharded model."""

import argparse
import functools
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch_xla.distributed.spmd as xs
from peft import LoraConfig, get_peft_model
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
from transformers import AutoModelForCausalLM


def parse_options():
    parser = argparse.ArgumentParser(description="Fine-tune a language model with LoRA.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's manual")
    parser.add_argument("--context", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=16, help="rows, over all hosts")
    parser.add_argument("--held-out", type=int, default=32, help="rows to evaluate on")
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=5)
    parser.add_argument("--export", help="a folder for the adapter, as PEFT reads it")
    return parser.parse_args()


def rows_of_tokens(options, tokenizer):
    """Those to train on and those to evaluate on. All have one length, so XLA compiles once."""
    manual = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    text = options.text.read_text(encoding="utf-8") if options.text else manual
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    rows = tokens.unfold(0, options.context, options.context)
    if len(rows) < options.held_out + options.batch_size:
        raise SystemExit(f"the text has {len(rows)} rows: too few for --held-out and one batch")
    return rows[options.held_out :], rows[: options.held_out]


def sharded_model(options, mesh):
    torch.manual_seed(0)  # Every host must make the same adapter.
    model = AutoModelForCausalLM.from_pretrained(
        options.model, attn_implementation="eager", dtype=torch.float32
    )
    model.config.use_cache = False
    # GPT-2 does not say so, and Trainer then miscounts its targets.
    model.loss_type = "ForCausalLM"
    blocks = {type(m) for m in model.modules() if type(m).__name__ in model._no_split_modules}
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05))
    model.to("xla").tie_weights()  # The move to the device unties them.
    policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls=blocks)
    return SpmdFullyShardedDataParallel(
        model, mesh=mesh, shard_output=split_by_rows, auto_wrap_policy=policy
    ).train()


def split_by_rows(output, mesh):
    """A block gives a tensor or a tuple, and the whole model an object with logits."""
    tensor = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
    xs.mark_sharding(tensor, mesh, ("fsdp", None, None))


def adapter_of(model):
    """The base model never changes, so a checkpoint needs only these."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def say(line):
    """Work `line` out on every host, since reading a tensor may run a program on all of them."""
    if torch.distributed.get_rank() == 0:
        print(line)
