"""A Llama in Flax NNX on several hosts, which runs the code of docs/reusing.md.

The arguments are a folder that the hosts share, and a bucket.
"""

import re
import shutil
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tensorstore
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import spmd.jax
from spmd.jax import Checkpointer, export_safetensors, init, load_from, make_mesh
from tests.runtime.launcher import ROOT, report

TOKENS = np.arange(12).reshape(2, 6) * 5 % 37
WIDTH, HEADS, LAYERS, VOCABULARY = 16, 2, 2, 40
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCABULARY,
}


def run_from_the_docs(words, **names):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reusing.md").read_text(), re.S)
    (block,) = (block for block in blocks if words in block)
    exec(block, names := vars(spmd.jax) | {"nnx": nnx} | names)
    return names


def module(**parts):
    return nnx.Dict(parts)


def llama(mesh, axis, seed, classes=4):
    """NumPy draws the weights, since compiling JAX's initialisers would take most of the test."""
    random = np.random.default_rng(seed)

    def param(*shape):
        values = random.normal(0, 0.4, shape).astype(np.float32)
        sharding = NamedSharding(mesh, P(*[None] * (len(shape) - 1), axis))
        return nnx.Param(jax.make_array_from_callback(shape, sharding, values.__getitem__))

    kernels = ["q", "k", "v", "o", "gate", "up", "down"]
    return module(
        embed=module(embedding=param(VOCABULARY, WIDTH)),
        layers=module(
            **{name: module(kernel=param(LAYERS, WIDTH, WIDTH)) for name in kernels},
            **{name: module(scale=param(LAYERS, WIDTH)) for name in ("norm1", "norm2")},
        ),
        norm=module(scale=param(WIDTH)),
        head=module(kernel=param(WIDTH, classes)),
    )


@jax.jit
def logits_of(params):
    def norm(x, scale):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale["scale"]

    def rotated(x):
        half = WIDTH // HEADS // 2
        angles = (np.arange(6)[:, None] / 10000 ** (np.arange(half) / half))[:, None]
        a, b, cos, sin = x[..., :half], x[..., half:], np.cos(angles), np.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def layer(x, own):
        h = norm(x, own["norm1"])
        q, k, v = ((h @ own[name]["kernel"]).reshape(2, 6, HEADS, -1) for name in "qkv")
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        h = norm(x := x + mixed.reshape(x.shape) @ own["o"]["kernel"], own["norm2"])
        gated = jax.nn.silu(h @ own["gate"]["kernel"]) * (h @ own["up"]["kernel"])
        return x + gated @ own["down"]["kernel"], None

    table = params["embed"]["embedding"]
    return norm(jax.lax.scan(layer, table[TOKENS], params["layers"])[0], params["norm"]) @ table.T


def whole(array):
    return multihost_utils.process_allgather(array, tiled=True).tolist()


def fine_tune(root, mesh, seed):
    model = llama(mesh, "tensor", seed, classes=2)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    head = whole(model.head.kernel[...])
    names = run_from_the_docs(
        "nnx.update",
        Checkpointer=lambda: Checkpointer(root / "tuned"),
        source=root / "source",
        model=model,
        optimizer=optimizer,
    )
    embedding = model.embed.embedding[...]
    found = {
        "start": names["start"],
        "head is as initialised": whole(model.head.kernel[...]) == head,
        "embedding": whole(embedding),
        "tile": embedding.addressable_shards[0].data.shape,
    }
    return found, names["state"]


def start_from_another_run(root, rows, grid):
    model = llama(rows, "fsdp", 0)
    table = np.random.default_rng(0).random((512, 512), np.float32)
    table = jax.make_array_from_callback(
        table.shape, NamedSharding(rows, P("fsdp")), table.__getitem__
    )
    with Checkpointer(root / "source") as checkpoints:
        checkpoints.save(7, {"model": nnx.state(model), "table": table})
    report(embedding=whole(model.embed.embedding[...]))

    def bytes_read():
        name = "/tensorstore/kvstore/file/bytes_read"
        (metric,) = tensorstore.experimental_collect_matching_metrics(name, True)
        return metric["values"][0]["value"]

    before = bytes_read()
    load_from(root / "source", table, part="table")
    report(share_read=(bytes_read() - before) / table.nbytes)

    first, state = fine_tune(root, grid, 1)
    with Checkpointer(root / "tuned") as checkpoints:
        checkpoints.save(0, state)
    if jax.process_index() == 0:
        shutil.rmtree(root / "source")
    report(first=first, restarted=fine_tune(root, grid, 2)[0])
    return model, table


def export(model, table, root, bucket):
    for _ in range(2):
        run_from_the_docs("to_llama", model=model, sizes=SIZES, folder=f"{bucket}/llama")
    report(logits=whole(logits_of(nnx.to_pure_dict(nnx.state(model)))))

    many = {str(number): table for number in range(16)}
    export_safetensors({"warm": table}, root / "many")
    tracemalloc.start()
    export_safetensors(many, root / "many", max_file_bytes=table.nbytes)
    report(tables_held=tracemalloc.get_traced_memory()[1] / table.nbytes)
    tracemalloc.stop()


if __name__ == "__main__":
    init()
    root, bucket = Path(sys.argv[1]), sys.argv[2]
    rows, grid = make_mesh({"fsdp": 4}), make_mesh({"data": 2, "tensor": 2})
    export(*start_from_another_run(root, rows, grid), root, bucket)
    like = jax.ShapeDtypeStruct((4, 2), jnp.float32, sharding=NamedSharding(rows, P("fsdp")))
    report(released=whole(load_from(f"{bucket}/released/jax", like, part="weights")))
