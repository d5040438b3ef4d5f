"""Fine-tune a Hugging Face model with LoRA under FSDPv2, in a loop of our own.

    make env-torch && source .venv-torch/bin/activate
    spmdjob run examples/lora/job.yaml --local

Stop it and start it again: it goes on from its last checkpoint, with the same losses.
"""

import torch
import torch_xla
from parts import adapter_of, parse_options, rows_of_tokens, say, sharded_model
from transformers import AutoTokenizer

from spmd.torch import Checkpointer, Loader, export_safetensors, gather, init, make_mesh

options = parse_options()
init()
mesh = make_mesh()
tokenizer = AutoTokenizer.from_pretrained(options.model)
training, held_out = rows_of_tokens(options, tokenizer)
model = sharded_model(options, mesh)
adapter = adapter_of(model)
optimizer = torch.optim.AdamW(adapter.values(), options.learning_rate)


def losses_by_row(tokens):
    logits = model(input_ids=tokens[:, :-1]).logits
    return -logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).mean((1, 2))


with Checkpointer(every=options.save_every) as checkpoints:
    state, start = checkpoints.restore({"adapter": adapter, "optimizer": optimizer})
    loader = Loader(training, mesh, options.batch_size, shuffle=True, epochs=None, start_step=start)
    for step, batch, mask in loader:
        if step >= options.steps:
            break
        loss = (losses_by_row(batch) * mask).sum() / mask.sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        say(f"step {step} loss {loss.item():.4f}")
        checkpoints.save(step, state)

model.eval()
with torch.no_grad():
    losses = gather(losses_by_row, Loader(held_out, mesh, options.batch_size))
say(f"held-out loss {losses.mean():.4f} over {len(losses)} rows")

if options.export:
    export_safetensors(model, options.export, tokenizer=tokenizer)
