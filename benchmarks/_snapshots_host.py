"""One host of snapshots.py, in either framework: FRAMEWORK MEASURE MEGABYTES FOLDER"""

import os
import sys
import time

import numpy as np

from tests.runtime.launcher import report
from tests.runtime.snapshots import Memory

LEAVES, TURNS, NEVER = 50, 21, 10**9


class Jax:
    def __init__(self, megabytes):
        import jax

        import spmd.jax

        self.jax, self.spmd, self.mesh = jax, spmd.jax, spmd.jax.make_mesh({"data": -1})
        split = jax.NamedSharding(self.mesh, jax.sharding.PartitionSpec("data"))
        shape = (jax.device_count(), megabytes * 10**6 // (4 * LEAVES * jax.local_device_count()))
        self.state = [jax.numpy.ones(shape, device=split) for _ in range(LEAVES)]
        self._places = [np.array(shard) for shard in self._shards()]
        # The mean makes the hosts wait for each other, as a gradient's does. It divides, since a
        # state that grew by it would overflow, and no snapshot is kept of one that is not finite.
        self._step = jax.jit(
            lambda state: [leaf + 1 / state[0][:, 0].mean() for leaf in state], donate_argnums=0
        )

    def _shards(self):
        return [shard.data for leaf in self.state for shard in leaf.addressable_shards]

    def step(self):
        self.state = self.jax.block_until_ready(self._step(self.state))

    def plain_copy(self):
        for place, shard in zip(self._places, self._shards(), strict=True):
            np.copyto(place, np.asarray(shard))


class Torch:
    def __init__(self, megabytes):
        import torch
        import torch_xla
        import torch_xla.distributed.spmd as xs

        import spmd.torch

        self.xla, self.xs, self.spmd = torch_xla, xs, spmd.torch
        self.mesh = spmd.torch.make_mesh({"data": -1})
        shape = (2, megabytes * 10**6 // (8 * LEAVES))
        self.state = [torch.ones(shape).to("xla") for _ in range(LEAVES)]
        for leaf in self.state:
            xs.mark_sharding(leaf, self.mesh, ("data", None))

    def step(self):
        for leaf in self.state:
            leaf += 1
        self.xla.sync(wait=True)
        self.xla.core.xla_model.wait_device_ops()

    def plain_copy(self):
        return [self.xs.wrap_if_sharded(leaf).local_shards for leaf in self.state]


def hold(framework, folder):
    memory, turns = Memory(), []
    os.environ |= memory.variables()
    checkpoints = framework.spmd.Checkpointer(folder, every=NEVER, snapshot_every=1)
    for step in range(2 + TURNS):
        framework.step()
        began = time.perf_counter()
        copied = framework.plain_copy()
        copy = time.perf_counter() - began
        del copied
        framework.step()
        began = time.perf_counter()
        checkpoints.save(step, framework.state)
        save = time.perf_counter() - began
        checkpoints._snapshots._taker.wait()
        turns.append([copy, save, time.perf_counter() - began])
    report(turns=turns[2:], memory=memory.used)


def train(framework, folder):
    attempt, host = os.environ["SPMD_ATTEMPT"], os.environ["SPMD_PROCESS_ID"]
    with (
        framework.spmd.Checkpointer(f"{folder}/run", every=NEVER, snapshot_every=1) as checkpoints,
        open(f"{folder}/steps.{attempt}.{host}", "w") as log,
    ):
        framework.state, start = checkpoints.restore(framework.state)
        rows = np.zeros(64, "f")
        for step, _, _ in framework.spmd.Loader(
            rows, framework.mesh, 8, epochs=None, start_step=start
        ):
            framework.step()
            print(step, os.getpid(), os.environ["SPMD_SUPERVISOR_PID"], file=log, flush=True)
            checkpoints.save(step, framework.state)


if __name__ == "__main__":
    name, measure, megabytes, folder = sys.argv[1:]
    {"hold": hold, "train": train}[measure](
        {"jax": Jax, "torch": Torch}[name](int(megabytes)), folder
    )
