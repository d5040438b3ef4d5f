"""What packed, mixed batches cost against Grain alone, and how long a late resume takes.

One process with one device. All methods read the same tokenized documents from Arrow files, and end
with a batch on the device. They take turns, in a new order each time.
"""

import itertools
import random
import statistics
import tempfile
import time

import datasets
import grain
import jax
import numpy as np

from benchmarks import _table as table
from spmd.jax import Checkpointer, Loader, Packed, feed, make_mesh

LENGTH, BATCH_SIZE, DOCUMENTS, WEIGHTS = 2048, 32, 20_000, (3, 1)
STEPS, TURNS = 30, 7
ALONE = grain.ReadOptions(num_threads=0)


def tokenized(folder, mean, seed):
    """Documents of very uneven lengths, as on the web."""
    generator = np.random.default_rng(seed)
    sizes = generator.lognormal(np.log(mean) - 0.5, 1.0, DOCUMENTS).astype(int) + 1
    documents = [generator.integers(50_000, size=size, dtype=np.int32) for size in sizes]
    datasets.Dataset.from_dict({"tokens": documents}).save_to_disk(f"{folder}/{mean}-{seed}")
    return datasets.load_from_disk(f"{folder}/{mean}-{seed}")


class Documents:
    """Straight from Arrow, as Packed reads them. Asking `datasets` would slow the baseline."""

    def __init__(self, dataset):
        self._column = dataset.data.column("tokens")

    def __len__(self):
        return len(self._column)

    def __getitem__(self, index):
        return {"tokens": self._column[index].values.to_numpy()}


def mixed(sources):
    endless = [grain.MapDataset.source(source).shuffle(seed=0).repeat() for source in sources]
    return grain.MapDataset.mix(endless, WEIGHTS)


def packed_rows(sources):
    return mixed([Packed(source, LENGTH) for source in sources])


def grain_packer(sources):
    documents = mixed([Documents(source) for source in sources]).to_iter_dataset(ALONE)
    packer = grain.experimental.ConcatThenSplitIterDataset
    return packer(documents, length_struct={"tokens": LENGTH}).batch(BATCH_SIZE)


def cpu_per_step(methods):
    names, spent = list(methods), {name: [] for name in methods}
    for _ in range(TURNS):
        for name in random.sample(names, len(names)):
            began = time.process_time()
            for batch in itertools.islice(methods[name](), STEPS):
                jax.block_until_ready(batch)
            spent[name].append((time.process_time() - began) / STEPS)
    return {name: statistics.median(each) for name, each in spent.items()}


def compare(sources, mesh):
    def by_grain():
        return packed_rows(sources).to_iter_dataset(ALONE).batch(BATCH_SIZE)

    return cpu_per_step(
        {
            "packer": lambda: map(jax.device_put, grain_packer(sources)),
            "rows": lambda: map(jax.device_put, by_grain()),
            "Loader": lambda: Loader(packed_rows(sources), mesh, BATCH_SIZE),
            "feed": lambda: feed(grain_packer(sources), mesh),
        }
    )


def resume_times(folder, steps_from, last_steps):
    """From opening the checkpoint to the first batch. `steps_from(start, by_hand)` gives steps."""
    for last in last_steps:
        with Checkpointer(f"{folder}/{last}") as checkpoints:
            for step, _, _ in itertools.islice(steps_from(last, True), 1):
                checkpoints.save(step, np.zeros(1))
    spent = {last: [] for last in last_steps}
    for _ in range(3 * TURNS):
        for last in random.sample(last_steps, len(last_steps)):
            began = time.perf_counter()
            with Checkpointer(f"{folder}/{last}") as checkpoints:
                _, start = checkpoints.restore(np.zeros(1))
                steps = iter(steps_from(start, False))
                first = jax.block_until_ready(next(steps))
                spent[last].append(time.perf_counter() - began)
                steps.close()
            expected = next(iter(steps_from(start, True)))
            assert first.step == last + 1
            assert (first.data["tokens"] == expected.data["tokens"]).all()
    return [statistics.median(each) for each in spent.values()]


def milliseconds(seconds):
    return f"{1000 * seconds:.1f} ms"


def main():
    datasets.disable_progress_bars()
    mesh = make_mesh(devices=jax.devices()[:1])
    with tempfile.TemporaryDirectory() as folder:
        table.head(
            "Mean document",
            "Grain's packer",
            "`Packed` in a `Loader`",
            "`Packed`, batched by Grain",
            "The `Loader` against that",
            "Grain's packer through `feed`",
        )
        for mean in (100, 1000):
            sources = [tokenized(folder, mean, seed) for seed in range(2)]
            cpu = compare(sources, mesh)
            table.row(
                f"{mean} tokens",
                milliseconds(cpu["packer"]),
                table.ratio(cpu["Loader"], cpu["packer"]),
                milliseconds(cpu["rows"]),
                table.ratio(cpu["Loader"], cpu["rows"]),
                table.ratio(cpu["feed"], cpu["packer"]),
            )

        def loader(start, _):
            return Loader(packed_rows(sources), mesh, BATCH_SIZE, start_step=start)

        def stream(start, move_by_hand):
            batches = iter(packed_rows(sources).batch(BATCH_SIZE).to_iter_dataset(ALONE))
            if move_by_hand:
                batches.set_state({"next_index": start})
            return feed(batches, mesh, start_step=start)

        print()
        table.head("Resuming", "At step 10", "At step 1,000,000", "Ratio")
        for name, steps_from in (("A `Loader`", loader), ("A Grain stream in `feed`", stream)):
            early, late = resume_times(f"{folder}/{steps_from.__name__}", steps_from, [9, 999_999])
            table.row(name, milliseconds(early), milliseconds(late), table.ratio(late, early))
