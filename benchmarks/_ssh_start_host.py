"""Plain JAX, which notes when it began and when its first step ended. It uses nothing of ours."""

import os
import time
from pathlib import Path

began = time.time()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax.sharding import Mesh, NamedSharding, PartitionSpec  # noqa: E402

# The benchmark edits this line, and looks for the new value in the notes.
EDITION = 0

jax.distributed.initialize(
    os.environ["JAX_COORDINATOR_ADDRESS"],
    int(os.environ["JAX_NUM_PROCESSES"]),
    int(os.environ["JAX_PROCESS_ID"]),
)
split = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
rows = jax.make_array_from_process_local_data(split, jnp.ones((8, 64)))


@jax.jit
def step(weights, rows):
    return weights - 0.1 * jax.grad(lambda w: jnp.square(rows @ w - 1).mean())(weights)


step(jnp.zeros(64), rows).block_until_ready()
Path(os.environ["NOTES"], f"{EDITION}.{jax.process_index()}").write_text(f"{began} {time.time()}")
