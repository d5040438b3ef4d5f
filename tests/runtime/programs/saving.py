"""Runs one Checkpointer for each argument after the folder, and counts up to that step."""

import argparse
import os
import signal
import threading

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from spmd.jax import Checkpointer, init, make_mesh
from tests.runtime.launcher import report


def count(directory, mesh, last):
    """Saves at every step. Returns the step that it resumed at, and the sum that it found."""
    total = jnp.zeros(4, device=NamedSharding(mesh, P("data")))
    with Checkpointer(directory, every=1, keep=2) as checkpoints:
        total, start = checkpoints.restore(total)
        found = float(total.sum())
        for step in range(start, last + 1):
            checkpoints.save(step, total := total + 1)
    return [start, found]


def die_before_the_record(step):
    """The save of `step` writes its arrays but not our record. Then the first host is killed."""
    write_record = ocp.JsonCheckpointHandler.async_save
    finalize = ocp.PyTreeCheckpointHandler.finalize

    def is_doomed(path):
        return path.parent.name.split(".")[0] == str(step)

    async def skip(self, path, *args, **kwargs):
        return [] if is_doomed(path) else await write_record(self, path, *args, **kwargs)

    def die(self, path):
        if is_doomed(path):
            os.kill(os.getpid(), signal.SIGKILL)
            threading.Event().wait()
        finalize(self, path)

    ocp.JsonCheckpointHandler.async_save, ocp.PyTreeCheckpointHandler.finalize = skip, die


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("directory")
    parser.add_argument("last_steps", type=int, nargs="+")
    parser.add_argument("--die-in", type=int)
    args = parser.parse_args()
    init()
    if args.die_in is not None:
        die_before_the_record(args.die_in)
    mesh, outcomes = make_mesh({"data": jax.device_count()}), []
    for last in args.last_steps:
        try:
            outcomes.append(count(args.directory, mesh, last))
        except Exception as error:
            outcomes.append(f"{type(error).__name__}: {error}")
    report(outcomes=outcomes)


if __name__ == "__main__":
    main()
