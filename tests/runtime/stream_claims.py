"""Resuming a stream, as both frameworks must. A subclass supplies `framework` and `mesh`."""

import itertools
import logging

import numpy as np
import pytest


class Counting:
    """Batches of 4 numbers from `first` up to 80, with a position that counts from `first`."""

    def __init__(self, first=0, noise=False):
        self.first, self.noise, self.given, self.reads = first, noise, 0, 0

    def __iter__(self):
        return self

    def __next__(self):
        if (start := self.first + 4 * self.given) >= 80:
            raise StopIteration
        self.given, self.reads = self.given + 1, self.reads + 1
        noise = np.random.default_rng(None if self.noise else 0).random(4, np.float32)
        return {"id": np.arange(start, start + 4, dtype=np.int32), "noise": noise}

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Unstorable(Counting):
    def state_dict(self):
        return {"given": self.given, "file": object()}


ALL = np.arange(80).reshape(20, 4).tolist()


def joined(parts):
    return [batch for part in parts for batch in part]


def ids(data):
    return np.array(data["id"].tolist()).tolist()


class Resuming:
    @pytest.fixture
    def train(self, framework, mesh, tmp_path, caplog):
        caplog.set_level(logging.WARNING, "spmd")

        def train(make, steps=None, **options):
            """One attempt. `make` is given the step to start from."""
            with framework.Checkpointer(tmp_path, every=1000) as checkpoints:
                _, start = checkpoints.restore({"nothing": 0})
                fed = framework.feed(make(start), mesh, start_step=start, **options)
                seen = []
                for step, data, _ in itertools.islice(fed, steps):
                    seen.append(ids(data))
                    checkpoints.save(step, {"nothing": 0})
                fed.close()
            return seen

        return train

    @pytest.fixture
    def warnings(self, caplog):
        return lambda: [record.getMessage() for record in caplog.records if record.name == "spmd"]


class StreamClaims(Resuming):
    @pytest.mark.parametrize("prefetch", [0, 8])
    def test_a_stream_goes_on_after_the_trained_batch_and_not_the_prefetched(
        self, prefetch, train, warnings
    ):
        parts = [train(lambda _: Counting(), n, prefetch=prefetch) for n in (1, 9, 3, None, None)]
        assert [len(part) for part in parts] == [1, 9, 3, 7, 0]
        assert joined(parts) == ALL
        [warning] = warnings()
        assert "the feed from step 20 has no batch, since its stream was at its end" in warning

    def test_a_resume_reads_one_old_batch_however_many_there_were(self, train):
        train(lambda _: Counting(), 18)
        late = Counting()
        assert train(lambda _: late) == ALL[18:]
        assert late.reads == 3

    def test_a_stream_with_random_augmentation_is_known_by_its_other_columns(self, train, warnings):
        assert joined(train(lambda _: Counting(noise=True), n) for n in (9, 1, None)) == ALL
        assert all("only some columns are as they were" in warning for warning in warnings())

    def test_a_stream_whose_position_lags_is_read_again(self, train, warnings):
        class Lagging(Counting):
            def state_dict(self):
                return {"given": max(self.given - 1, 0)}

        assert train(lambda _: Lagging(), 5) + train(lambda _: Lagging()) == ALL
        assert "reads the first 5 batches of its Lagging again" in warnings()[0]

    def test_a_script_that_makes_a_later_stream_is_not_moved_twice(self, train, warnings):
        assert joined(train(lambda start: Counting(4 * start), n) for n in (3, 4, None)) == ALL
        assert "takes its Counting as the script gave it" in warnings()[0]

    @pytest.mark.parametrize("how", ["loads", "reads"])
    def test_a_script_that_moves_the_same_stream_is_not_moved_twice(self, how, train, warnings):
        def moved(start):
            stream = Counting()
            if how == "loads":
                stream.load_state_dict({"given": start})
            else:
                list(itertools.islice(stream, start))
            return stream

        assert joined(train(moved, n) for n in (3, 4, None)) == ALL
        assert warnings() == []

    def test_a_stream_with_no_position_is_left_alone_with_one_warning(self, train, warnings):
        def moved(start):
            return itertools.islice(Counting(), start, None)

        assert joined(train(moved, n) for n in (3, None)) == ALL
        [warning] = warnings()
        assert "the islice that feed() was given offers no position" in warning

    def test_a_position_that_cannot_be_stored_is_reached_by_reading_again(self, train, warnings):
        assert joined(train(lambda _: Unstorable(), n) for n in (5, 2, None)) == ALL
        assert "cannot be saved (TypeError: a object is neither" in warnings()[0]
        assert "reads the first 7 batches of its Unstorable again" in warnings()[-1]

    def test_skipped_steps_are_passed_over_and_stay_so_after_a_resume(self, train):
        skip = [2, range(5, 8)]
        parts = [train(lambda _: Counting(), n, skip=skip) for n in (4, 1, None)]
        assert joined(parts) == [*ALL[:2], *ALL[3:5], *ALL[8:]]

    def test_a_resume_with_another_fingerprint_is_refused(self, train):
        train(lambda _: Counting(), 2)
        assert train(lambda _: Counting(), 1, fingerprint={"text": ("v", 1)}) == ALL[2:3]
        assert train(lambda _: Counting(), 1, fingerprint={"text": ["v", 1]}) == ALL[3:4]
        changed = r"""the fingerprint's text was \["v", 1\] and is now "w"\..*allow_data_change"""
        with pytest.raises(ValueError, match=changed):
            train(lambda _: Counting(), fingerprint={"text": "w"})
