"""A start is slow, so this runs several programs, given as JSON: [[name, argument, ...], ...]"""

import json
import sys

import torch
import torch.distributed as dist
import torch_xla.runtime as xr

from spmd.torch import Loader, init, make_mesh
from tests.pytorch.programs import feeding, training
from tests.runtime.launcher import report


def group():
    processes = [None] * dist.get_world_size()
    dist.all_gather_object(processes, xr.process_index())
    report(rank=dist.get_rank(), by_rank=processes, backend=dist.get_backend(), spmd=xr.is_spmd())


def disagree():
    try:
        Loader(torch.zeros(64 + (dist.get_rank() == 1)), make_mesh(), 32)
    except ValueError as error:
        report(disagreement=f"{type(error).__name__}: {error}")


def raise_on(rank):
    # All meet first: a host that is still in init() would fail there, in Gloo's words.
    Loader(torch.zeros(64), make_mesh(), 32)
    if dist.get_rank() == rank:
        raise KeyError("no such file")
    Loader(torch.zeros(64), make_mesh(), 32)


PROGRAMS = {
    "group": group,
    "disagree": disagree,
    "raise_on": raise_on,
    "feeding": feeding.main,
    "training": training.main,
    "plain": training.plain,
}

init()
init()
for name, *arguments in json.loads(sys.argv[1]):
    PROGRAMS[name](*arguments)
