"""Train on a weighted mixture of text files, packed into rows, and resume on any number of hosts.

    pip install datasets grain transformers
    spmdjob run examples/packing/job.yaml --local              # stop it, or kill it
    spmdjob run examples/packing/job.yaml --local --hosts 2    # the same tokens at each step

Each `--source FILE WEIGHT` is Parquet or JSONL, with a column named "text". By default, it mixes
Python's manual (JSONL) with some of Python's own source code (Parquet), three parts to one.
"""

import argparse
import inspect
import tempfile
from pydoc_data.topics import topics

import datasets
import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from transformers import AutoTokenizer

from spmd.jax import Checkpointer, Loader, Packed, init, make_mesh

LENGTH, BATCH_SIZE, WIDTH = 64, 8, 16


def write_samples(folder):
    manual = [part for name in sorted(topics) for part in topics[name].split("\n\n")]
    functions = inspect.getmembers(inspect, inspect.isfunction)
    code = [inspect.getsource(each) for _, each in functions if each.__module__ == "inspect"]
    datasets.Dataset.from_dict({"text": manual}).to_json(f"{folder}/manual.jsonl")
    datasets.Dataset.from_dict({"text": code}).to_parquet(f"{folder}/code.parquet")
    return [(f"{folder}/manual.jsonl", 3), (f"{folder}/code.parquet", 1)]


def tokenized(path, tokenizer):
    """`datasets` keeps the tokens in a file, so a restart on this host does not tokenize again."""

    def encode(texts):
        encoded = tokenizer(texts, verbose=False)["input_ids"]
        return {"tokens": [[*tokens, tokenizer.eos_token_id] for tokens in encoded]}

    is_parquet = path.endswith(".parquet")
    texts = (datasets.Dataset.from_parquet if is_parquet else datasets.Dataset.from_json)(path)
    return texts.map(encode, batched=True, input_columns="text", remove_columns=texts.column_names)


def mixture(sources, tokenizer):
    """Rows are mixed, and not documents, so each weight is a share of the tokens."""
    packed = [Packed(tokenized(path, tokenizer), LENGTH) for path, _ in sources]
    endless = [grain.MapDataset.source(rows).shuffle(seed=0).repeat() for rows in packed]
    return grain.MapDataset.mix(endless, [float(weight) for _, weight in sources])


def loss_of(weights, batch):
    """One layer of attention, in which a token sees only the earlier ones of its own document."""
    tokens, segments = batch["tokens"], batch["segment_ids"]
    x = weights["tokens"][tokens] + weights["positions"][batch["positions"]]
    q, k, v = jnp.einsum("btw,cwd->cbtd", x, weights["qkv"])[:, :, :, None]
    same = segments[:, None, :, None] == segments[:, None, None, :]
    x += jax.nn.dot_product_attention(q, k, v, mask=same, is_causal=True)[:, :, 0]
    scores = jax.nn.log_softmax(x[:, :-1] @ weights["tokens"].T)
    losses = -jnp.take_along_axis(scores, tokens[:, 1:, None], -1)[..., 0]
    return losses.mean(where=(segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0))


@jax.jit
def train_step(weights, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    tokens = batch["tokens"].ravel().astype(jnp.uint32)
    checksum = (tokens * jnp.arange(1, tokens.size + 1, dtype=jnp.uint32)).sum()
    return jax.tree.map(lambda w, g: w - 0.3 * g, weights, gradients), loss, checksum


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--source", nargs=2, action="append", metavar=("FILE", "WEIGHT"))
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()

    init()
    mesh = make_mesh()
    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        rows = mixture(args.source or write_samples(folder), tokenizer)

    random = np.random.default_rng(0)
    shapes = {"tokens": [len(tokenizer)], "positions": [LENGTH], "qkv": [3, WIDTH]}
    weights = {name: random.normal(0, 0.2, [*shape, WIDTH]) for name, shape in shapes.items()}
    weights = jax.device_put(jax.tree.map(np.float32, weights), NamedSharding(mesh, P()))

    with Checkpointer(every=10) as checkpoints:
        weights, start = checkpoints.restore(weights)
        # Other weights, seeds or documents are refused anyway. This adds the tokenizer's name.
        loader = Loader(rows, mesh, BATCH_SIZE, start_step=start, fingerprint=args.tokenizer)
        for step, batch, _ in loader:
            if step >= args.steps:
                break
            weights, loss, checksum = train_step(weights, batch)
            line = f"step {step} loss {loss:.4f} tokens {checksum:08x}"
            if jax.process_index() == 0:
                print(line, flush=True)
            checkpoints.save(step, weights)


if __name__ == "__main__":
    main()
