"""Gathering results and resuming streams on several hosts, in either framework."""

import itertools

import numpy as np

from tests.runtime.stream_claims import Counting

EXAMPLES = 37
# More than the hosts exchange in one round.
LONG = "é" * 400_000


def text_of(index):
    return LONG if index == 5 else f"text {index}"


def evaluate(framework, mesh, axes):
    def doubled(data):
        return {"double": data["id"] * 2, "text": data["text"]}

    def summary(results):
        texts = [text_of(double // 2) for double in results["double"]]
        return [results["double"].tolist(), results["text"].tolist() == texts]

    def columns(ids):
        return {"id": ids.astype(np.int32), "text": [text_of(index) for index in ids]}

    everything = np.arange(EXAMPLES)
    loader = framework.Loader(columns(everything), mesh, 16, batch_axes=axes, shuffle=True)
    index, count = framework.data_shard(mesh, axes)
    own = np.array_split(everything, count)[index]
    fed = framework.feed([columns(own[i : i + 8]) for i in range(0, len(own), 8)], mesh, axes)
    return [summary(framework.gather(doubled, steps)) for steps in (loader, fed)]


def resume(framework, mesh, axes, folder):
    """The streams have 1 batch, none (and no position), 5 and 7. Each attempt takes 2 steps."""
    index, _ = framework.data_shard(mesh, axes)
    seen = []
    for _ in range(4):
        with framework.Checkpointer(folder) as checkpoints:
            _, start = checkpoints.restore({"nothing": 0})
            stream = [] if index == 1 else Counting(76 - 8 * index)
            fed = framework.feed(stream, mesh, axes, start_step=start)
            for step in itertools.islice(fed, 2):
                seen.append(framework.gather(lambda data: data["id"], [step]).tolist())
                checkpoints.save(step.step, {"nothing": 0})
            fed.close()
    return seen


def unbroken(shards):
    streams = [list(Counting(76 - 8 * index)) for index in range(shards) if index != 1]
    steps = itertools.zip_longest(*streams)
    return [[int(n) for batch in step if batch for n in batch["id"]] for step in steps]


def gathered():
    return [[list(range(0, 2 * EXAMPLES, 2)), True]] * 2
