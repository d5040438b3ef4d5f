"""A start is slow, so this runs several programs, given as JSON: [[name, argument, ...], ...]"""

import functools
import json
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.profiler as xp
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

import spmd.torch
from spmd.torch import Checkpointer, Loader, feed, init, make_mesh
from spmd.torch._start import joined
from tests.pytorch.programs import feeding, training
from tests.runtime.accidents import Accidents, Framework
from tests.runtime.launcher import report
from tests.runtime.programs import agreeing, real_data


def group():
    processes = [None] * dist.get_world_size()
    dist.all_gather_object(processes, xr.process_index())
    report(rank=dist.get_rank(), by_rank=processes, backend=dist.get_backend(), spmd=xr.is_spmd())


def profile():
    with tempfile.TemporaryDirectory() as folder:
        xp.start_trace(folder)
        with xp.Trace("a marked span"):
            pass
        xp.stop_trace()
        [trace] = Path(folder).rglob("*.xplane.pb")
        report(traced=b"a marked span" in trace.read_bytes())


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


def raise_in_a_step(folder, rank):
    """The other host stays in its step, as it would in a TPU's collective."""
    with Checkpointer(folder):
        if dist.get_rank() == rank:
            raise KeyError("no such file")
        threading.Event().wait()


def outlast_the_store(folder):
    """The Checkpointer is never closed, and one host works on for as long as it watches."""
    Checkpointer(folder)
    if os.environ["SPMD_PROCESS_ID"] != "0":
        for thread in threading.enumerate():
            if thread.name == "spmd-alarm":
                thread.join()


def agree():
    mesh, stops = make_mesh(), agreeing.Stops(joined().peers, dist.barrier)
    agreeing.main(
        lambda batches, **options: feed(batches, mesh, **options), joined().peers, dist.barrier
    )

    def make_a_group(number):
        """The others wait in PyTorch's store for the host that holds back its first check."""
        if number == 0:
            if dist.get_rank() == 1:
                dist.recv(torch.zeros(1), 0)
                signal.raise_signal(signal.SIGTERM)
        elif number == 1:
            if dist.get_rank() == 0:
                dist.send(torch.zeros(1), 1)
            dist.new_group(backend="gloo")

    report(stopped_beside_a_new_group=stops.stopped_at(make_a_group))


def accidents(folder):
    mesh = make_mesh({"data": -1})

    def split(numbers):
        xs.mark_sharding(tensor := torch.from_numpy(numbers).to("xla"), mesh, ("data",))
        return tensor

    # `.cpu()` needs the other hosts' devices, which all ask for it at the same point.
    framework = Framework(Checkpointer, split, lambda tensor: tensor.cpu(), torch.tensor)
    batches = functools.partial(Loader, torch.zeros(64), mesh, 32, epochs=None)
    Accidents(framework, folder, dist.get_rank(), dist.barrier).meet_all(batches)

    torch_xla.manual_seed(100 + dist.get_rank())
    with Checkpointer(f"{folder}/seeds") as checkpoints:
        checkpoints.save(0, {})
        seeds = [xm.get_rng_state()]
    torch_xla.manual_seed(0)
    with Checkpointer(f"{folder}/seeds") as checkpoints:
        checkpoints.restore({})
    report(seeds=[*seeds, xm.get_rng_state()])


def data(folder):
    own, shared = make_mesh({"data": -1}), make_mesh({"data": 2, "tensor": -1})
    report(gathered=[real_data.evaluate(spmd.torch, mesh, "data") for mesh in (own, shared)])
    report(resumed_streams=real_data.resume(spmd.torch, own, "data", folder))


PROGRAMS = {
    "accidents": accidents,
    "agree": agree,
    "data": data,
    "group": group,
    "profile": profile,
    "disagree": disagree,
    "raise_on": raise_on,
    "raise_in_a_step": raise_in_a_step,
    "outlast_the_store": outlast_the_store,
    "feeding": feeding.main,
    "training": training.main,
    "plain": training.plain,
}

init()
init()
for name, *arguments in json.loads(sys.argv[1]):
    PROGRAMS[name](*arguments)
