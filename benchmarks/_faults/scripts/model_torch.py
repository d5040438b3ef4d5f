"""A small network under PyTorch/XLA, with checkpoints."""

import marks

# isort: split
import os

import torch
import torch_xla

from spmd.torch import Checkpointer, Loader, init, make_mesh

marks.reached("imported")
init()
mesh = make_mesh({"data": -1})
marks.reached("joined")

torch.manual_seed(0)
rows = torch.randn(4096, 64)
layers = [torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64)]
model = torch.nn.Sequential(*layers).to("xla")
optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

with Checkpointer(os.path.abspath("checkpoints"), every=10) as checkpoints:
    state, start = checkpoints.restore({"model": model, "optimizer": optimizer})
    marks.reached("restored")
    for step, batch, _ in Loader(rows, mesh, 32, shuffle=True, epochs=None, start_step=start):
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        loss.item()
        marks.stepped(step)
        checkpoints.save(step, state)
        marks.wait_for_the_devices(step)
