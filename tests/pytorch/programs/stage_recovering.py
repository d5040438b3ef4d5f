"""Trains stages twice: once unbroken, and then with checkpoints, through a plot's mishaps."""

import os
import signal
import time
from pathlib import Path

import torch
import torch_xla

from spmd.checkpoints.writer import Writer
from spmd.torch import Checkpointer, Loader, Pipeline, make_mesh, this_island
from tests.pytorch.programs.stage_model import Part, examples, sharded, token_losses
from tests.runtime.plots import HOST, ISLAND, PLOT, die, record, record_the_resume

mesh, STAGES = make_mesh({"data": 2, "tensor": -1}), this_island().count


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.02)


def meet(kind, step):
    if kind == "kill":
        die()
    elif kind == "sigterm":
        signal.raise_signal(signal.SIGTERM)
    elif kind == "commit":  # It dies once the others have committed this step.

        def die_behind_the_others(_):
            for other in set(range(STAGES)) - {ISLAND}:
                wait_for(f"checkpoints/stage-{other}-of-{STAGES}/{step}/commit.json")
            die()

        Writer.before_commit = die_behind_the_others
    else:
        wait_for(kind)


def made():
    torch_xla.manual_seed(ISLAND)
    model = sharded(Part(ISLAND, STAGES, drops=0.2), mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    pipeline = Pipeline(model, mesh, microbatches=3, loss_fn=token_losses)
    return pipeline, {"model": model, "optimizer": optimizer}


def train(pipeline, state, start):
    loader = Loader(examples(6 * PLOT["steps"]), mesh, 6, shuffle=True, start_step=start)
    for step, batch, mask in loader:
        NOW[:] = [step]
        pipeline.step(batch["tokens"], target=batch["labels"], mask=mask)
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        yield step


def meet_mishaps(*_):
    """In the middle of a step, while the other stages wait for this one's tensors."""
    for island, step, kind in PLOT["mishaps"]:
        met = Path(f"met.{island}.{step}")
        if [island, step, 0] == [ISLAND, *NOW, HOST] and not met.exists():
            met.touch()
            meet(kind, step)


def weights(state):
    return [one.detach().cpu().tolist() for one in state["model"].parameters()]


NOW = []
record(notes=os.environ["SPMD_NOTES_DIR"])
if not Path(f"unbroken.{ISLAND}.{HOST}").exists():
    pipeline, state = made()
    for _ in train(pipeline, state, 0):
        torch_xla.sync()  # As a save does. Each sync moves the random seed on.
    record(unbroken=weights(state))
    Path(f"unbroken.{ISLAND}.{HOST}").touch()

pipeline, state = made()
state["model"].register_forward_hook(meet_mishaps)
with Checkpointer("checkpoints", every=2, keep=1) as checkpoints:
    state, start = checkpoints.restore(state)
    record_the_resume()
    for step in train(pipeline, state, start):
        checkpoints.save(step, state)
        if step % 2 == 0:
            checkpoints.wait()  # So each mishap meets a known set of checkpoints.
record(weights=weights(state))
