"""Train a transformer whose layers are divided among islands, to predict Python's manual.

    make env-torch && export PATH=$PWD/.venv-torch/bin:$PATH
    spmdjob run examples/pipeline-torch/job.yaml --local

Each island makes only its own layers, and shards them with FSDPv2. With --check, it compares its
first step's gradients with those of the whole model in plain PyTorch.
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

from spmd.torch import Checkpointer, Loader, Pipeline, init, make_mesh, this_island

VOCABULARY, CONTEXT, WIDTH, HEADS, BLOCKS = 128, 16, 32, 2, 2
BATCH_SIZE, MICROBATCHES, LEARNING_RATE = 64, 4, 0.01

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=31)
parser.add_argument("--check", action="store_true")
args = parser.parse_args()


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))

    def forward(self, tokens):
        return self.tokens(tokens) + self.positions


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def head():
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))


LAYERS = [Embedding, *[Block] * BLOCKS, head]


def make_layers(numbers):
    layers = nn.Sequential()
    for number in numbers:
        torch.manual_seed(number)  # So a layer begins the same on any number of islands.
        layers.append(LAYERS[number]())
    return layers


def token_losses(logits, labels):
    return cross_entropy(logits.transpose(1, 2), labels, reduction="none")


def largest_error(batch):
    """Of this stage's gradients, against those of the whole model on the CPU."""
    whole = make_layers(range(len(LAYERS)))
    token_losses(whole(batch[:, :-1]), batch[:, 1:]).mean().backward()
    ours, plain = (
        torch.cat([weight.grad.flatten() for weight in layers.parameters()]).cpu()
        for layers in (model, whole[first:stop])
    )
    return (ours - plain).abs().max().item()


init()
mesh, island = make_mesh(), this_island()
is_first_host = torch.distributed.get_rank() == 0
if island.count > len(LAYERS):
    parser.error(f"{len(LAYERS)} layers cannot fill {island.count} islands; raise BLOCKS")

manual = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
windows = torch.tensor(list(manual.encode("ascii", "ignore"))).unfold(0, CONTEXT + 1, CONTEXT)

first, stop = (len(LAYERS) * i // island.count for i in (island.index, island.index + 1))
model = SpmdFullyShardedDataParallel(make_layers(range(first, stop)), mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
# Before the Checkpointer and the Loader, which it tells that the islands are stages.
pipeline = Pipeline(model, mesh, microbatches=MICROBATCHES, loss_fn=token_losses)

with Checkpointer(every=10) as checkpoints:
    state, start = checkpoints.restore({"model": model, "optimizer": optimizer})
    loader = Loader(windows, mesh, BATCH_SIZE, shuffle=True, epochs=None, start_step=start)
    for step, batch, mask in loader:
        if step >= args.steps:
            break
        loss = pipeline.step(batch[:, :-1], target=batch[:, 1:], mask=mask)
        if args.check and step == 0:
            error = largest_error(batch.cpu())  # Every host of an island must read them.
            if is_first_host:
                print(f"stage {island.index} has the plain model's gradients to within {error:.1e}")
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and island.leads and is_first_host:
            print(f"step {step} loss {loss:.4f}")
        checkpoints.save(step, state)
