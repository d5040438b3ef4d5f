"""One host of feeding_torch.py. It runs in .venv-torch."""

import io
import itertools
import time

import numpy as np
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from spmd.torch import Loader, data_shard, feed, make_mesh
from tests.runtime.launcher import report

TURNS = 5


class Counted(Dataset):
    def __init__(self, length, make):
        self._length, self._make, self.reads = length, make, 0

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        self.reads += 1
        return self._make(index)


def jpegs():
    """224x224 images, decoded from memory."""
    files = [io.BytesIO() for _ in range(64)]
    for seed, file in enumerate(files):
        coarse = np.random.default_rng(seed).integers(256, size=(28, 28, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((224, 224)).save(file, "JPEG")
    return lambda i: torch.from_numpy(np.array(Image.open(io.BytesIO(files[i % 64].getvalue()))))


def whole_batch(dataset, mesh, batch_size, rank):
    batches = DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, 1, 0))
    sharding = xs.ShardingSpec(mesh, ("data", *[None] * (rank - 1)))
    return MpDeviceLoader(batches, torch_xla.device(), input_sharding=sharding)


def loader(dataset, mesh, batch_size, rank):
    return Loader(dataset, mesh, batch_size, shuffle=True)


def fed(dataset, mesh, batch_size, rank):
    index, count = data_shard(mesh)
    sampler = DistributedSampler(dataset, count, index)
    return feed(DataLoader(dataset, batch_size // count, sampler=sampler), mesh)


METHODS = {
    "`MpDeviceLoader`, whole batch on every host": whole_batch,
    "`Loader`": loader,
    "`feed` of a `DataLoader`": fed,
}


def time_methods(make, steps, batch_size):
    """For each method and turn: the rows read, CPU seconds and wall seconds of a step."""
    samples, mesh = {name: [] for name in METHODS}, make_mesh({"data": -1})
    for _, (name, method) in itertools.product(range(TURNS), METHODS.items()):
        dataset = Counted(steps * batch_size, make)
        torch.distributed.barrier()
        began = np.array([0, time.process_time(), time.perf_counter()])
        assert sum(1 for _ in method(dataset, mesh, batch_size, make(0).ndim + 1)) == steps
        ended = [dataset.reads, time.process_time(), time.perf_counter()]
        samples[name].append(list((ended - began) / steps))
    return samples


if __name__ == "__main__":
    tokens = torch.randint(50_000, (50 * 512, 128), generator=torch.Generator().manual_seed(0))
    report(tokens=time_methods(tokens.__getitem__, 50, 512))
    report(images=time_methods(jpegs(), 8, 128))
