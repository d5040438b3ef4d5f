"""Feeds numbered examples on some meshes, and reports what arrived and what this host read."""

import torch
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch.utils.data import DataLoader, Dataset

from spmd.torch import Loader, data_shard, feed, make_mesh
from tests.runtime.launcher import report

LENGTH, BATCH_SIZE, SEED = 75, 32, 7


def example(number):
    """Leaves of three ranks. Every value is different, and none is padding's 0."""
    return {
        "id": torch.tensor(number + 1),
        "tokens": torch.arange(8, dtype=torch.int32) + 8 * number + 1,
        "pixels": (torch.arange(6.0) + 6 * number + 1).reshape(2, 3),
    }


class Numbered(Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return LENGTH

    def __getitem__(self, number):
        self.read.append(number)
        return example(number)


def arrived(steps):
    """Each step's example numbers, with None for padding, once every value has been checked."""
    numbers = []
    for _, data, mask in steps:
        whole = {name: tensor.cpu() for name, tensor in data.items()}
        ids = zip(whole["id"].tolist(), mask.cpu().tolist(), strict=True)
        numbers.append([number - 1 if is_real else None for number, is_real in ids])
        for row, number in enumerate(numbers[-1]):
            for name, value in example(number or 0).items():
                torch.testing.assert_close(whole[name][row], value * (number is not None))
    return numbers


def on_mesh(axes, batch_axes, tokens=None):
    mesh, dataset = make_mesh(axes), Numbered()
    specs = tokens and {"tokens": (batch_axes, tokens)}
    options = {"batch_axes": batch_axes, "specs": specs}
    steps = list(Loader(dataset, mesh, BATCH_SIZE, shuffle=True, seed=SEED, **options))
    index, count = data_shard(mesh, batch_axes)
    own = DataLoader(Numbered(), BATCH_SIZE // count, sampler=range(index, LENGTH, count))
    shard = xs.wrap_if_sharded(steps[0].data["tokens"]).local_shards[0]
    return {
        "mesh": mesh.get_logical_mesh().tolist(),
        "loaded": arrived(steps),
        "read": dataset.read,
        "tile": list(shard.data.shape),
        "shard": [index, count],
        "fed": arrived(feed(own, mesh, **options)),
    }


def main(cases):
    """A case is the arguments of `on_mesh`."""
    report(
        process=xr.process_index(), feeding={name: on_mesh(*case) for name, case in cases.items()}
    )
