"""Many feeding scenarios in one job of 4 hosts with 2 devices each. It reports; tests judge."""

import logging
import os
import threading
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import spmd.peers.group
from spmd.jax import Loader, data_shard, feed, init, make_mesh
from spmd.jax._internals import peers_of
from tests.runtime.launcher import report
from tests.runtime.programs import agreeing, real_data

LENGTH, BATCH_SIZE, SEED = 37, 24, 5


class Example(NamedTuple):
    index: int
    tokens: np.ndarray


class Recording:
    def __init__(self, length, bad=None):
        self.length, self.bad, self.reads = length, bad, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.bad:
            raise OSError("bad disk")
        self.reads.append(index)
        return {"pair": Example(index, 4 * index + np.arange(4))}


def add_noise(example, seed):
    return {**example, "noise": np.random.default_rng(seed).integers(1000, size=(2, 2))}


def meshes():
    """Each with its batch axes. Hosts hold rows alone, in pairs, all together, or overlapping."""
    devices = np.array(jax.devices())

    def dealt(order, shape):
        return Mesh(devices[order].reshape(shape), ("data", "model"))

    return {
        "data": (make_mesh({"data": 8, "model": 1}), "data"),
        "pairs": (make_mesh({"data": 2, "model": 4}), "data"),
        "replicated": (make_mesh({"data": 1, "x": 2, "model": 4}), "data"),
        "two axes": (make_mesh({"data": 2, "fsdp": 2, "model": 2}), ("fsdp", "data")),
        "shuffled": (dealt([4, 5, 0, 1, 6, 7, 2, 3], (4, 2)), "data"),
        "interleaved": (dealt([6, 2, 0, 4, 7, 3, 1, 5], (4, 2)), "data"),
        "overlapping": (dealt([1, 2, 3, 4, 5, 6, 7, 0], (4, 2)), "data"),
    }


def gathered(steps, mesh):
    """Each step as the devices see it, after a real all-gather."""
    gather = jax.jit(lambda tree: tree, out_shardings=NamedSharding(mesh, P()))
    whole = ((step, gather((data, mask))) for step, data, mask in steps)
    return [(step, *jax.tree.map(lambda x: np.asarray(x).tolist(), tree)) for step, tree in whole]


def outcome(steps):
    try:
        return len(list(steps()))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def load(mesh, axes):
    dataset, specs = Recording(LENGTH), {"pair": Example(None, P(axes, "model"))}
    options = {"shuffle": True, "seed": SEED, "epochs": 2, "transform": add_noise}
    steps = list(Loader(dataset, mesh, BATCH_SIZE, batch_axes=axes, specs=specs, **options))
    shards = steps[0].data["pair"].tokens.addressable_shards
    return {
        "batches": gathered(steps, mesh),
        "reads": dataset.reads,
        "rows": sorted({row for shard in shards for row in range(BATCH_SIZE)[shard.index[0]]}),
        "token share": shards[0].data.shape[1] * mesh.shape["model"],
    }


def stream(mesh, axes):
    """Shard 0 is empty when there are others. Shard i has 20 * i + 3 rows, in batches of 8."""
    index, count = data_shard(mesh, axes)
    ids = 1000 * index + 1 + np.arange(20 * index + 3 if index or count == 1 else 0)
    batches = (Example(ids[i : i + 8], ids[i : i + 8, None] * 2) for i in range(0, len(ids), 8))
    return {"shard": (index, count), "batches": gathered(feed(batches, mesh, axes), mesh)}


def mistakes(all_meshes):
    odd, (mesh, _), (pairs, _) = jax.process_index() == 2, all_meshes["data"], all_meshes["pairs"]
    ids = np.arange(64)

    def failing_stream():
        yield np.arange(2)
        if odd:
            raise OSError("connection reset")

    def unseeded(example, seed):
        return np.random.default_rng().random(4)

    return {
        "length": lambda: Loader(ids[odd:], mesh, 8),
        "seed": lambda: Loader(ids, mesh, 8, seed=int(odd)),
        "batch size": lambda: Loader(ids, mesh, 8 + odd),
        "start": lambda: Loader(ids, mesh, 8, start_step=int(odd)),
        "mesh": lambda: Loader(ids, pairs if odd else mesh, 8),
        "device order": lambda: feed([], all_meshes["shuffled" if odd else "interleaved"][0]),
        "call": lambda: feed([], mesh) if odd else Loader(ids, mesh, 8),
        "dtype": lambda: Loader(ids.astype("f4" if odd else "i4"), mesh, 8),
        "unseeded": lambda: Loader(ids, pairs, 8, transform=unseeded),
        "stream by rank": lambda: feed([ids[:4], ids[:4] + odd], pairs),
        "stream by rank, later": lambda: feed([ids[:4]] * 150 + [ids[:4] + odd], pairs),
        "indivisible": lambda: Loader(ids, mesh, 100),
        "indivisible stream": lambda: feed([ids[:3]] * 2, mesh),
        "indivisible sequence": lambda: Loader(np.ones((8, 6)), pairs, 8, specs=P("data", "model")),
        "first read": lambda: Loader(Recording(64, bad=5), mesh, 8),
        "stream read": lambda: feed(failing_stream(), mesh),
        "all empty": lambda: feed([], mesh),
    }


def wait_for_a_late_host(mesh):
    """Process 3 holds back until process 0 has complained."""
    complaints = []
    marker = os.path.join(os.environ["SCRATCH"], "complained")
    handler = logging.Handler()
    handler.emit = lambda record: (
        complaints.append(record.getMessage()),
        open(marker, "w").close(),
    )
    logging.getLogger("spmd").addHandler(handler)
    spmd.peers.group._POLL_SECONDS = spmd.peers.group._COMPLAIN_SECONDS = 0.1
    while jax.process_index() == 3 and not os.path.exists(marker):
        threading.Event().wait(0.02)
    Loader(np.arange(8), mesh, 8)
    return complaints


def main():
    init()
    all_meshes = meshes()
    mesh = all_meshes["data"][0]
    report(load={name: load(*case) for name, case in all_meshes.items()})
    report(stream={name: stream(*case) for name, case in all_meshes.items()})
    report(mistakes={name: outcome(steps) for name, steps in mistakes(all_meshes).items()})

    total = jax.jit(lambda data, mask: (mask.sum(), data.sum(where=mask)))
    sums = [jax.device_get(total(data, mask)) for _, data, mask in Loader(range(1001), mesh, 128)]
    report(evaluation=np.sum(sums, axis=0).tolist())

    report(
        gathered={name: real_data.evaluate(spmd.jax, *case) for name, case in all_meshes.items()}
    )
    report(resumed=real_data.resume(spmd.jax, mesh, "data", f"{os.environ['SCRATCH']}/streams"))

    tiny = Recording(3)
    report(tiny={"batches": gathered(Loader(tiny, mesh, 8), mesh), "reads": tiny.reads})

    if jax.process_index() == 1:
        report(alone=len(list(Loader(range(8), make_mesh(devices=jax.local_devices()), 2))))

    os.environ["SPMD_NUM_SLICES"] = "2"
    across = make_mesh([spmd.jax.Axis("data", 4), spmd.jax.Axis("stage", 2, slices=2)])
    report(across=[[device.process_index for device in row] for row in across.devices])
    agreeing.main(
        lambda batches, **options: feed(batches, mesh, **options),
        lambda: peers_of(range(jax.process_count())),
        lambda: multihost_utils.sync_global_devices("a step"),
    )
    report(complaints=wait_for_a_late_host(mesh))


if __name__ == "__main__":
    main()
