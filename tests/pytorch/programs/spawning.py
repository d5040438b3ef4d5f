"""A script that calls init() at its top, as each worker that it spawns does again."""

import torch_xla.runtime as xr
from torch.utils.data import DataLoader

from spmd.torch import feed, init, make_mesh
from tests.runtime.launcher import report

init()


def where(examples):
    return {"on_cpu": [xr.device_type() == "CPU"] * 4, "processes": [xr.process_count()] * 4}


if __name__ == "__main__":
    mesh = make_mesh()
    own = DataLoader([0], collate_fn=where, num_workers=1, multiprocessing_context="spawn")
    ((_, data, _),) = feed(own, mesh)
    report(own=xr.device_type(), **{name: set(x.cpu().tolist()).pop() for name, x in data.items()})
