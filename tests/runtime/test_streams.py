"""Streams that resume, with the real libraries, on one device."""

import itertools
import json
import weakref

import datasets
import grain
import numpy as np
import pytest

import spmd.jax
from spmd.jax import Checkpointer, Loader, feed
from tests.runtime.stream_claims import ALL, Counting, Resuming, StreamClaims, ids, joined


@pytest.fixture
def framework():
    return spmd.jax


class TestAnyStream(StreamClaims):
    pass


def rows():
    return grain.MapDataset.range(80).map(lambda index: {"id": np.int32(index)})


def in_order(dataset):
    return dataset.to_iter_dataset(grain.ReadOptions(num_threads=0))


def with_noise(row, random):
    return row | {"noise": random.normal(size=8)}


def grain_loader():
    sampler = grain.samplers.IndexSampler(80, shuffle=True, seed=1, num_epochs=1)
    source, batch = [{"id": np.int32(index)} for index in range(80)], grain.transforms.Batch(4)
    return grain.DataLoader(data_source=source, sampler=sampler, operations=[batch])


def grain_packer():
    documents = grain.MapDataset.range(90).map(lambda n: {"id": np.full(1 + n % 3, n, np.int32)})
    packer = grain.experimental.FirstFitPackIterDataset
    return packer(in_order(documents), length_struct={"id": 4}, num_packing_bins=5).batch(
        2, drop_remainder=True
    )


def hugging_face():
    return datasets.Dataset.from_dict({"id": range(80)}).to_iterable_dataset(num_shards=4)


EXACT = {
    "Grain's MapDataset": lambda: rows().shuffle(seed=3).batch(4),
    "Grain's iterator": lambda: iter(rows().shuffle(seed=3).to_iter_dataset().batch(4)),
    "Grain's DataLoader": grain_loader,
    "Grain's packer": grain_packer,
    "Hugging Face": lambda: hugging_face().batch(4),
    "Hugging Face, mapped": lambda: hugging_face().map(dict).batch(4).with_format("numpy"),
}


class TestLibraries(Resuming):
    @pytest.mark.parametrize("name", EXACT)
    def test_a_library_s_stream_resumes_by_its_position(self, name, train, warnings):
        parts = [train(lambda _: EXACT[name](), steps) for steps in (1, 6, None)]
        assert joined(parts) == [np.array(batch["id"]).tolist() for batch in EXACT[name]()]
        assert warnings() == []

    @pytest.mark.parametrize("share", [1, 0.1])
    def test_a_shuffle_buffer_loses_no_example(self, share, train, warnings):
        def shuffled(_=0):
            parts = [hugging_face().shuffle(seed=1, buffer_size=16), hugging_face()]
            return datasets.interleave_datasets(parts, [share, 1 - share], seed=2).batch(4)

        assert train(shuffled, 7) + train(shuffled) == [batch["id"] for batch in shuffled()]
        at_the_first_save, at_the_resume = warnings()
        assert "leaves out the examples in its shuffle buffer" in at_the_first_save
        assert "reads the first 7 batches of its IterableDataset again" in at_the_resume

    def test_a_stream_that_has_grown_is_not_moved_and_both_lengths_are_named(self, train, warnings):
        train(lambda _: rows()[:40].batch(4), 3)
        assert train(lambda _: rows().batch(4)) == ALL
        assert "its length was 10 and is now 20" in warnings()[0]

    @pytest.mark.parametrize(
        "later",
        [
            lambda start: rows()[4 * start :].batch(4),
            lambda start: in_order(rows()[4 * start :]).batch(4),
            lambda start: in_order(rows()[4 * start :]).random_map(with_noise, seed=0).batch(4),
            lambda start: hugging_face().skip(4 * start).batch(4),
        ],
    )
    def test_a_stream_that_the_script_cuts_is_not_moved_twice(self, later, train):
        assert train(later, 3) + train(later, 5) + train(later) == ALL

    def test_a_later_pass_over_a_resumed_dataset_starts_at_its_start(self, train):
        dataset = hugging_face().batch(4)
        train(lambda _: hugging_face().batch(4), 5)
        assert train(lambda _: dataset) == ALL[5:]
        assert [batch["id"] for batch in dataset] == ALL

    def test_a_resume_with_other_weights_is_refused(self, train):
        def mixed(*weights):
            parts = [in_order(rows()), in_order(rows())]
            return lambda _: iter(grain.IterDataset.mix(parts, weights).batch(4))

        train(mixed(3, 1), 2)
        train(mixed(0.75, 0.25), 2)
        with pytest.raises(ValueError, match=r"weights was 0\.75:0\.25 and is now 0\.5:0\.5"):
            train(mixed(1, 1))


def attempt(folder, loop):
    with Checkpointer(folder) as checkpoints:
        return list(loop(checkpoints, checkpoints.restore(0)[1]))


def test_two_streams_in_one_loop_each_get_their_own_position_after_a_look(mesh, tmp_path):
    def loop(checkpoints, start):
        next(feed(Counting(), mesh, start_step=start))
        both = (feed(Counting(first), mesh, start_step=start) for first in (0, 40))
        for one, other in itertools.islice(zip(*both, strict=False), 3):
            list(feed(Counting(60), mesh))  # An evaluation.
            checkpoints.save(one.step, 0)
            yield ids(one.data), ids(other.data)

    seen = attempt(tmp_path, loop) + attempt(tmp_path, loop)
    assert seen == list(zip(ALL[:6], ALL[10:16], strict=True))


def test_a_script_that_looks_ahead_saves_the_position_of_the_step_that_it_names(mesh, tmp_path):
    def loop(checkpoints, start):
        fed = feed(Counting(), mesh, start_step=start)
        for now, _ in itertools.islice(itertools.pairwise(fed), 3):
            checkpoints.save(now.step, 0)
            yield ids(now.data)

    assert attempt(tmp_path, loop) + attempt(tmp_path, loop) == ALL[:6]


def test_after_a_stop_at_an_epoch_s_last_batch_the_next_epoch_is_whole(mesh, tmp_path):
    def loop(checkpoints, start):
        for step, _, _ in itertools.islice(feed(Counting(), mesh, start_step=start), 20):
            checkpoints.save(step, 0)
        if start:
            yield from (ids(data) for _, data, _ in feed(Counting(), mesh, start_step=start))

    assert attempt(tmp_path, loop) + attempt(tmp_path, loop) == ALL


def test_a_script_that_saves_between_epochs_gets_the_whole_next_one(mesh, tmp_path):
    def loop(checkpoints, start):
        yield from (ids(data) for _, data, _ in feed(Counting(), mesh, start_step=start))
        checkpoints.save(start + 19, 0)

    assert attempt(tmp_path, loop) + attempt(tmp_path, loop) == ALL + ALL


@pytest.mark.parametrize("numbered_by", [1, 2], ids=["steps", "batches"])
@pytest.mark.parametrize("moves_it", [False, True])
def test_a_script_that_takes_two_batches_a_step_goes_on_after_both(
    numbered_by, moves_it, mesh, tmp_path
):
    def loop(checkpoints, start):
        stream = Counting()
        stream.given = 2 * start * moves_it
        fed = feed(stream, mesh, start_step=numbered_by * start)
        for step in range(start, 2 * start + 1):
            yield from (ids(next(fed).data) for _ in range(2))
            checkpoints.save(step, 0)

    assert joined(attempt(tmp_path, loop) for _ in range(3)) == ALL[:14]


def test_a_stream_and_its_workers_do_not_outlive_a_loop_that_is_left(mesh):
    stream = Counting()
    fed, alive = feed(stream, mesh), weakref.ref(stream)
    del stream
    next(fed)
    fed.close()
    assert alive() is None


def test_a_script_that_forgets_start_step_is_told(mesh, tmp_path, caplog):
    def loop(checkpoints, start):
        for step, _ in enumerate(itertools.islice(feed(Counting(), mesh), 2), start):
            yield checkpoints.save(step, 0)

    attempt(tmp_path, loop)
    assert caplog.text == ""
    attempt(tmp_path, loop)
    assert caplog.text.count("pass it the step from restore(), 2, as start_step") == 1


def test_an_evaluation_s_stream_needs_no_position(mesh, tmp_path, caplog):
    def loop(checkpoints, start):
        for step, _, _ in Loader(range(8), mesh, 2, start_step=start):
            list(feed([np.ones(2)] * 9, mesh))
            yield checkpoints.save(step, 0)

    attempt(tmp_path, loop)
    assert caplog.text == ""


def test_a_checkpoint_with_no_position_leaves_the_stream_alone(mesh, tmp_path):
    def loop(checkpoints, start):
        for step, data, _ in itertools.islice(feed(Counting(), mesh, start_step=start), 2):
            checkpoints.save(step, 0)
            yield ids(data)

    attempt(tmp_path, loop)
    path = tmp_path / "1/data/metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"order": {"data shards": 1}}))
    assert attempt(tmp_path, loop) == ALL[:2]
