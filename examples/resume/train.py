"""Stop at any step, and carry on with any number of hosts as if nothing had happened.

    spmdjob run examples/resume/job.yaml --local              # stop it with Ctrl-C
    spmdjob run examples/resume/job.yaml --local --hosts 2    # and it goes on from there

A linear classifier on generated points, with random augmentation, checkpoints, snapshots in memory,
and an evaluation that counts each of its 1,001 examples once.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from spmd.jax import Checkpointer, Loader, init, make_mesh

FEATURES, CLASSES, BATCH_SIZE = 32, 8, 64


def make_points(count, seed):
    centres = np.random.default_rng(0).normal(0, 0.5, (CLASSES, FEATURES))
    random = np.random.default_rng(seed)
    labels = random.integers(CLASSES, size=count)
    return {"x": random.normal(centres[labels]).astype(np.float32), "label": labels}


def add_noise(example, seed):
    noise = np.random.default_rng(seed).normal(0, 0.1, FEATURES).astype(np.float32)
    return {**example, "x": example["x"] + noise}


@jax.jit
def train_step(weights, batch, mask):
    def loss_of(weights):
        scores = jax.nn.log_softmax(batch["x"] @ weights)
        return -jnp.take_along_axis(scores, batch["label"][:, None], 1)[:, 0].mean(where=mask)

    loss, gradient = jax.value_and_grad(loss_of)(weights)
    return weights - 0.01 * gradient, loss


@jax.jit
def count_right(weights, batch, mask):
    right = (batch["x"] @ weights).argmax(axis=1) == batch["label"]
    return jnp.stack([(right & mask).sum(), mask.sum()])


def say(line):
    if jax.process_index() == 0:
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--directory", help="by default, the manifest's checkpointDir")
    args = parser.parse_args()

    init()
    mesh = make_mesh()
    weights = jnp.zeros((FEATURES, CLASSES), device=NamedSharding(mesh, P()))

    with Checkpointer(args.directory, every=200, snapshot_every=10) as checkpoints:
        weights, start = checkpoints.restore(weights)
        say(f"Hosts: {jax.process_count()}, steps already done: {start}")
        loader = Loader(
            make_points(2000, seed=1),
            mesh,
            BATCH_SIZE,
            shuffle=True,
            epochs=args.epochs,
            transform=add_noise,
            start_step=start,
        )
        for step, batch, mask in loader:
            weights, loss = train_step(weights, batch, mask)
            loss = float(loss)
            if step % 25 == 0:
                say(f"step {step} loss {loss:.4f}")
            checkpoints.save(step, weights)

    held_out = Loader(make_points(1001, seed=2), mesh, BATCH_SIZE)
    right, total = sum(np.asarray(count_right(weights, data, mask)) for _, data, mask in held_out)
    say(f"{right} of {total} held-out points are right")


if __name__ == "__main__":
    main()
