"""Fine-tune a Hugging Face causal language model with FSDPv2, by default on Python's manual.

    make env-torch && source .venv-torch/bin/activate
    spmdjob run examples/fsdp/job.yaml --local

Stop it and start it again, with any number of hosts: it goes on from its last checkpoint.
"""

import argparse
import functools
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

from spmd.torch import Checkpointer, Loader, export_safetensors, init, make_mesh

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
parser.add_argument("--context", type=int, default=32)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--export", help="a folder for the result, as from_pretrained() reads it")
args = parser.parse_args()

init()
mesh = make_mesh()
is_first = torch.distributed.get_rank() == 0

manual = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = tokenizer.encode(args.text.read_text() if args.text else manual, verbose=False)
# Each row has one token more than the context, since every token is the target of those before it.
rows = torch.tensor(tokens).unfold(0, args.context + 1, args.context)


def shard_output(output, mesh):
    """Keep activations split by rows, or the compiler may gather them and not the weights."""
    tensor = output if isinstance(output, torch.Tensor) else output[0]
    xs.mark_sharding(tensor, mesh, ("fsdp", None, None))


model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="eager").train()
model.to("xla").tie_weights()  # The move to the device unties them.
blocks = {type(m) for m in model.modules() if type(m).__name__ in model._no_split_modules}
model = SpmdFullyShardedDataParallel(
    model,
    mesh=mesh,
    shard_output=shard_output,
    auto_wrap_policy=functools.partial(transformer_auto_wrap_policy, transformer_layer_cls=blocks),
)
optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)

with Checkpointer(every=10) as checkpoints:
    state, start = checkpoints.restore({"model": model, "optimizer": optimizer})
    loader = Loader(
        rows, mesh, args.batch_size, batch_axes="fsdp", shuffle=True, epochs=None, start_step=start
    )
    for step, batch, mask in loader:
        if step >= args.steps:
            break
        logits = model(batch[:, :-1], use_cache=False).logits
        losses = -logits.log_softmax(-1).gather(-1, batch[:, 1:, None]).mean((1, 2))
        loss = (losses * mask).sum() / mask.sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        # Every host must read the loss, or none: reading may run a program on all the devices.
        line = f"step {step} loss {loss.item():.4f}"
        if is_first:
            print(line)
        checkpoints.save(step, state)

if args.export:
    export_safetensors(model, args.export, tokenizer=tokenizer)
