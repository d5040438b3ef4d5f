"""Trains through the mishap named by its Nth argument in attempt N, and then again without any."""

import json
import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from spmd.jax import Checkpointer, Loader, make_mesh
from tests.runtime.snapshots import die_in_the_next_copy

ATTEMPT, HOST = int(os.environ["SPMD_ATTEMPT"]), int(os.environ["SPMD_PROCESS_ID"])
MISHAP, MISHAP_STEP = [*sys.argv[1:], None][ATTEMPT], 6 * ATTEMPT + 5
ROWS = np.random.default_rng(0).normal(size=(64, 8)).astype("f")
mesh = make_mesh({"data": -1})


def initial(mesh):
    def zeros(*spec):
        return jnp.zeros((8, 8), device=NamedSharding(mesh, P(*spec)))

    # The step returns the momentum split, though it begins whole.
    return {"weights": zeros(mesh.axis_names[0]), "momentum": zeros(), "key": jax.random.key(0)}


def train_step(state, rows):
    key, noise = jax.random.split(state["key"])
    rows += 0.1 * jax.random.normal(noise, rows.shape)
    slope = jax.grad(lambda weights: jnp.square(rows @ weights - rows).mean())(state["weights"])
    momentum = jax.lax.with_sharding_constraint(
        0.9 * state["momentum"] + slope, NamedSharding(mesh, P("data"))
    )
    return {"weights": state["weights"] - 0.1 * momentum, "momentum": momentum, "key": key}


train_step = jax.jit(train_step, donate_argnums=0)


def batches(start):
    return Loader(ROWS, mesh, 16, shuffle=True, epochs=6, start_step=start)


def meet_mishap():
    if MISHAP == "exception":
        raise RuntimeError("a bad row")
    if MISHAP == "copy":
        die_in_the_next_copy()
    if MISHAP == "host":
        os.kill(int(os.environ["SPMD_SUPERVISOR_PID"]), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGSEGV)


def record(**facts):
    with open(f"facts.{HOST}", "a") as file:
        print(json.dumps(facts), file=file)


def bits(state):
    shards = state["weights"].addressable_shards
    return [np.asarray(shard.data).tobytes().hex() for shard in shards]


def resume_on_another_mesh():
    try:
        with Checkpointer("meshes", snapshot_every=1) as checkpoints:
            checkpoints.save(0, initial(mesh))
            checkpoints.save(1, initial(mesh))
            raise KeyError
    except KeyError:
        with Checkpointer("meshes", snapshot_every=1) as checkpoints:
            return checkpoints.restore(initial(make_mesh({"fsdp": 2, "tensor": -1})))[1]


with Checkpointer("checkpoints", every=1000, snapshot_every=1) as checkpoints:
    state, start = checkpoints.restore(initial(mesh))
    record(**json.loads(Path(os.environ["SPMD_NOTES_DIR"], "resumed").read_text()))
    for step, rows, _ in batches(start):
        Path(f"begun.{ATTEMPT}.{step}").touch()
        state = train_step(state, rows)
        if (HOST, step) == (1, MISHAP_STEP):
            jax.block_until_ready(state)
            meet_mishap()
        checkpoints.save(step, state)

folder, _, *buffers = os.environ["SPMD_SNAPSHOT_MEMORY"].split()
record(memory=folder, blocks=sum(os.stat(f"{folder}/{each}").st_blocks for each in buffers))
unbroken = initial(mesh)
for _, rows, _ in batches(0):
    unbroken = jax.block_until_ready(train_step(unbroken, rows))
record(weights=bits(state), unbroken=bits(unbroken), on_another_mesh=resume_on_another_mesh())
