"""Train the language model of examples/lm, made deeper, with half of its layers on each slice.

    spmdjob run examples/pipeline/job.yaml --local

Kill any of the four hosts' processes, and the job goes on from its last checkpoint, to the same
weights. The checkpoint also resumes with another number of stages. docs/pipeline.md explains it.
"""

import argparse
import functools
import itertools

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from examples.lm import train as lm
from examples.lm.train import CONTEXT, HEADS, VOCABULARY, WIDTH
from spmd.jax import Checkpointer, Loader, init, make_mesh, pipeline

LAYERS, MICROBATCHES = 4, 4


def initial_weights(mesh):
    """Under `jit`, each device makes only its own part."""
    keys = iter(jax.random.split(jax.random.key(0), 7))

    def weight(shape, spec, scale=WIDTH**-0.5):
        values = scale * jax.random.normal(next(keys), shape)
        return jax.lax.with_sharding_constraint(values, NamedSharding(mesh, spec))

    return {
        "bytes": weight((VOCABULARY, WIDTH), P()),
        "positions": weight((CONTEXT, WIDTH), P()),
        "layers": {
            "qkv": weight(
                (LAYERS, WIDTH, 3, HEADS, WIDTH // HEADS), P("stage", None, None, "model")
            ),
            "mix": weight((LAYERS, HEADS, WIDTH // HEADS, WIDTH), P("stage", "model"), 0.02),
            "up": weight((LAYERS, WIDTH, 4 * WIDTH), P("stage", None, "model")),
            "down": weight((LAYERS, 4 * WIDTH, WIDTH), P("stage", "model"), 0.02),
        },
        "out": weight((WIDTH, VOCABULARY), P(), 0.02),
    }


def loss_of(weights, windows, mesh):
    x = weights["bytes"][windows[:, :-1]] + weights["positions"]
    x = pipeline(
        lm.apply_layer, weights["layers"], x, mesh, microbatches=MICROBATCHES, replica_axes="data"
    )
    log_probabilities = jax.nn.log_softmax(lm.normalize(x) @ weights["out"])
    return -jnp.take_along_axis(log_probabilities, windows[:, 1:, None], axis=-1).mean()


def train(mesh, directory, steps):
    def train_step(state, windows, step, rate):
        loss, gradients = jax.value_and_grad(loss_of)(state[0], windows, mesh)
        return lm.adam(state, gradients, step, rate), loss

    weights = jax.jit(functools.partial(initial_weights, mesh))()
    state = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)))
    shardings = jax.tree.map(lambda array: array.sharding, state)
    update = jax.jit(train_step, out_shardings=(shardings, None), donate_argnums=0)

    with Checkpointer(directory, every=10) as checkpoints:
        state, start = checkpoints.restore(state)
        # The default for batch_axes is the mesh's first axis, but every stage needs every row.
        loader = Loader(
            lm.load_text(),
            mesh,
            lm.BATCH_SIZE,
            batch_axes="data",
            shuffle=True,
            epochs=None,
            remainder="drop",
            start_step=start,
        )
        for step, windows, _ in itertools.islice(loader, max(steps - start, 0)):
            rate = lm.LEARNING_RATE * min((step + 1) / lm.WARM_UP, 1)
            state, loss = update(state, windows, step, rate)
            lm.say(f"step {step} loss {float(loss):.4f}")
            checkpoints.save(step, state)
    return state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--directory", help="by default, the manifest's checkpointDir")
    args = parser.parse_args()
    init()
    train(make_mesh(), args.directory, args.steps)
