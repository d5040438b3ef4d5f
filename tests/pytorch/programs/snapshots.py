"""Trains in shards through mishaps, and then again without any."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.distributed.spmd as xs

from spmd.torch import Checkpointer, make_mesh
from tests.runtime.launcher import report
from tests.runtime.snapshots import Attempts, Crash, Memory, die_in_the_next_copy

STEPS = 6


def initial(mesh, spec=("data", "model")):
    torch.manual_seed(0)
    torch_xla.manual_seed(dist.get_rank())
    # The rows do not divide over the devices.
    model = torch.nn.Linear(8, 7).to("xla")
    xs.mark_sharding(model.weight, mesh, spec)
    torch_xla.sync()
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}


def train_step(state):
    state["model"](torch.rand(4, 8, device="xla")).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def weights(state):
    return state["model"].weight.cpu().tolist()


def unbroken(mesh):
    state = initial(mesh)
    for _ in range(STEPS):
        train_step(state)
        torch_xla.sync()
    return weights(state)


def on_several_hosts(folder):
    """The attempts are in one start, and a host is lost by losing its memory."""
    mesh = make_mesh({"data": -1, "model": 2})
    attempts, resumes = Attempts(Checkpointer, Path(folder, str(dist.get_rank()))), []

    def train(until, state, lose=()):
        with attempts.open(Path(folder, "run")) as checkpoints:
            state, start = checkpoints.restore(state)
            for step in range(start, until):
                train_step(state)
                checkpoints.save(step, state)
            checkpoints._snapshots._taker.wait()  # For the last copy, as a longer step would.
            dist.barrier()
            raise Crash
        resumes.append(attempts.resumed)
        if dist.get_rank() in lose:
            attempts.memory.close()
            attempts.memory = Memory()
        return weights(state)

    train(2, initial(mesh))
    train(4, initial(mesh), lose=[1])
    report(weights=train(STEPS, initial(mesh)), unbroken=unbroken(mesh))
    another = initial(make_mesh({"all": -1}), (None, "all"))
    report(on_another_mesh=train(0, another, lose=[0, 1]))
    train(0, initial(mesh))
    report(resumes=resumes)


def in_a_job():
    """Its first attempt is killed in the middle of the snapshot of step 3."""
    mesh = make_mesh({"data": 2, "model": 2})
    with Checkpointer("checkpoints", snapshot_every=1) as checkpoints:
        state, start = checkpoints.restore(initial(mesh))
        for step in range(start, STEPS):
            train_step(state)
            if (os.environ["SPMD_ATTEMPT"], step) == ("0", 3):
                checkpoints._snapshots._taker.wait()
                die_in_the_next_copy()
            checkpoints.save(step, state)
    Path("facts").write_text(json.dumps([start, weights(state), unbroken(mesh)]))


if __name__ == "__main__":
    on_several_hosts(sys.argv[1]) if sys.argv[1:] else in_a_job()
