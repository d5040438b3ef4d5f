"""A Flax NNX model with Optax, which a kill at any step leaves with the very same weights.

    pip install flax optax
    spmdjob run examples/flax/job.yaml --local

A classifier with dropout, on generated points. docs/flax.md explains each part.
"""

import argparse

import jax
import numpy as np
import optax
from flax import nnx

from spmd.jax import Checkpointer, Loader, init, make_mesh

FEATURES, WIDTH, CLASSES, BATCH_SIZE = 32, 128, 8, 64


class Classifier(nnx.Module):
    def __init__(self, rngs):
        def split_over(*axes):
            return nnx.with_partitioning(nnx.initializers.lecun_normal(), axes)

        self.up = nnx.Linear(FEATURES, WIDTH, kernel_init=split_over(None, "model"), rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.down = nnx.Linear(WIDTH, CLASSES, kernel_init=split_over("model", None), rngs=rngs)

    def __call__(self, x):
        return self.down(self.dropout(nnx.relu(self.up(x))))


@nnx.jit
def create():
    model = Classifier(nnx.Rngs(0))
    rate = optax.warmup_cosine_decay_schedule(0, 3e-3, warmup_steps=5, decay_steps=1000)
    return model, nnx.Optimizer(model, optax.adamw(rate), wrt=nnx.Param)


def train_step(graph, state, batch, mask):
    model, optimizer = nnx.merge(graph, state)

    def loss_of(model):
        scores = model(batch["x"])
        losses = optax.softmax_cross_entropy_with_integer_labels(scores, batch["label"])
        return losses.mean(where=mask)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return nnx.state((model, optimizer)), loss


def make_points(count):
    random = np.random.default_rng(0)
    centres, labels = random.normal(0, 0.5, (CLASSES, FEATURES)), random.integers(0, CLASSES, count)
    return {"x": random.normal(centres[labels]).astype(np.float32), "label": labels}


def train(mesh, dataset, directory, epochs):
    with jax.set_mesh(mesh):
        graph, state = nnx.split(create())
    # Left to itself, the compiler may shard the new state otherwise than `restore` does.
    shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
    update = jax.jit(
        train_step, static_argnums=0, donate_argnums=1, out_shardings=(shardings, None)
    )
    with Checkpointer(directory, every=50) as checkpoints:
        state, start = checkpoints.restore(state)
        loader = Loader(dataset, mesh, BATCH_SIZE, shuffle=True, epochs=epochs, start_step=start)
        for step, batch, mask in loader:
            state, loss = update(graph, state, batch, mask)
            checkpoints.save(step, state)
            if step % 20 == 0 and jax.process_index() == 0:
                print(f"step {step} loss {float(loss):.4f}")
    return state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--directory", help="by default, the manifest's checkpointDir")
    args = parser.parse_args()
    init()
    train(make_mesh(), make_points(2000), args.directory, args.epochs)
