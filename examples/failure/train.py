"""A linear regression in which one host meets a bad record, once. `make demo-failure` runs it.

Nothing here handles the failure. The script only resumes from its checkpoint, as at any start.
"""

import os
import time

import jax
import numpy as np

from spmd.jax import Checkpointer, Loader, make_mesh


def check_record(step):
    if (os.environ["SPMD_ATTEMPT"], os.environ["SPMD_HOST_ID"], step) == ("0", "2", 50):
        raise ValueError("record 4711 has no label")


@jax.jit
def train_step(weights, batch):
    loss, gradient = jax.value_and_grad(lambda w: ((batch["x"] @ w - batch["y"]) ** 2).mean())(
        weights
    )
    return weights - 0.02 * gradient, loss


mesh = make_mesh()
x = np.random.default_rng(0).normal(size=(6000, 8)).astype(np.float32)
points = {"x": x, "y": x.sum(axis=1)}

with Checkpointer(every=20) as checkpoints:
    weights, start = checkpoints.restore(np.zeros(8, np.float32))
    for step, batch, _ in Loader(points, mesh, 60, shuffle=True, start_step=start):
        check_record(step)
        weights, loss = train_step(weights, batch)
        loss = float(loss)
        time.sleep(0.1)  # Slow enough to watch.
        if step % 10 == 0 and jax.process_index() == 0:
            print(f"step {step} loss {loss:.4f}")
        checkpoints.save(step, weights)
