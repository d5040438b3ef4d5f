"""`pipeline` against one written by hand, against no bubble at all, and against FSDP.

Each host is a process with one device, pinned to a core. The methods take turns in the same
processes, on a stack of transformer layers. A step is the loss and all its gradients.
"""

import json

import numpy as np

from benchmarks import _table
from spmd.layout.stages import Timetable
from tests.runtime import launcher

MEASURES = ("step", "bubble", "bytes", "compile")
# `rows` are those of one microbatch on one device.
MODEL = {"stages": 2, "microbatches": 8, "layers": 8, "width": 256, "rows": 2, "context": 128}


def run(measure, **changes):
    """By method, each host's samples."""
    setting = MODEL | changes
    command = ["-m", "benchmarks._pipeline_host", measure, json.dumps(setting)]
    hosts = launcher.run(command, setting["stages"] * setting.get("data", 1))
    return {method: np.array([host[method] for host in hosts]) for method in hosts[0]}


def median(samples):
    """A step lasts as long as its slowest host."""
    return np.median(samples.max(0))


def step():
    titles = ("`pipeline`", "By hand", "By hand, same policy", "Ratio")
    _table.head("Mesh", "Microbatches", "Tokens in each, on a device", *titles)
    sizes = ((2, 1, 4, 2), (2, 1, 16, 2), (4, 1, 8, 2), (2, 1, 4, 8), (4, 1, 8, 8), (2, 2, 8, 2))
    for stages, data, microbatches, rows in sizes:
        samples = run("step", stages=stages, data=data, microbatches=microbatches, rows=rows)
        parts = microbatches, f"{rows * MODEL['context']:,}"
        by_hand = [median(samples.pop(method)) for method in ("keeping all", "baseline")]
        mesh = f"stage={stages}" + f" x data={data}" * (data > 1)
        for method, time in zip(samples, map(median, samples.values()), strict=True):
            name = mesh if method == "ours" else "The same, without `replica_axes`"
            times = map(_table.seconds, (time, *by_hand))
            _table.row(name, *parts, *times, _table.ratio(time, min(by_hand)))


def bubble():
    _table.head("Stages", "Microbatches", "Rounds", "Measured", "By the formula")
    for sizes in ((2, 2, 1), (2, 4, 1), (2, 16, 1), (4, 4, 1), (4, 8, 1), (2, 2, 4), (4, 4, 2)):
        table = Timetable(*sizes)
        ours, ideal = map(median, run("bubble", **vars(table)).values())
        _table.row(*sizes, f"{1 - ideal / ours:.0%}", f"{table.bubble:.0%}")


def crossing():
    titles = ("`pipeline`", "FSDP", "Ratio", "`pipeline` on the wire", "FSDP on the wire")
    _table.head("Layers", "Tokens in a batch", *titles)
    for layers, rows in ((8, 1), (8, 8), (32, 1)):
        sent = run("bytes", layers=layers, rows=rows)
        (ours, our_wire), (fsdp, fsdp_wire) = sent["ours"][0], sent["baseline"][0]
        tokens = f"{rows * MODEL['microbatches'] * MODEL['context']:,}"
        cells = map(_megabytes, (ours, fsdp)), map(_megabytes, (our_wire, fsdp_wire))
        _table.row(layers, tokens, *cells[0], _table.ratio(ours, fsdp), *cells[1])


def compiling():
    titles = ("Compiling", "To the first row", "Working memory", "With `remat=True`")
    _table.head("Layers", "Microbatches", *titles)
    first = None
    for layers, microbatches in ((8, 8), (80, 8), (8, 64)):
        samples = run("compile", layers=layers, microbatches=microbatches)
        seconds, memory = np.median(samples["ours"][0], axis=0)
        first = first or seconds
        memories = map(_megabytes, (memory, samples["remat"][0, 0, 1]))
        time = _table.seconds(seconds), _table.ratio(seconds, first)
        _table.row(layers, microbatches, *time, *memories)


def _megabytes(size):
    return f"{size / 2**20:,.1f} MB"


def main(*measures):
    for measure in measures or MEASURES:
        {"step": step, "bubble": bubble, "bytes": crossing, "compile": compiling}[measure]()
        print()
