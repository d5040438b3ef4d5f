"""What both frameworks promise of when they save, what they keep, and where they go back to."""

import math
import os
import signal
import time

import numpy as np
import pytest

from spmd.checkpoints import folder as folders
from spmd.checkpoints import prompts
from spmd.checkpoints.reading import DamageError
from tests.runtime.snapshots import Attempts, Crash

NAN, INF = math.nan, math.inf


def entries(folder):
    return {name for name in os.listdir(folder) if not name.startswith(".spmd-lock")}


def steps(*numbers):
    return set(map(str, numbers))


def save_until_one_begins(checkpoints, step, state):
    while not checkpoints.save(step, state):
        step += 1
        time.sleep(0.01)
    return step


class KeepingClaims:
    """A subclass gives `Checkpointer` and `array(values, dtype)`."""

    @pytest.fixture
    def attempts(self, tmp_path, mesh):
        attempts = Attempts(self.Checkpointer, tmp_path)
        attempts.run = tmp_path / "run"
        yield attempts
        attempts.memory.close()

    def state(self, value, last=0.0):
        return {
            "w": self.array([value, last], "bfloat16"),
            "mask": self.array([0, -INF], "float32"),
        }

    def train(self, attempts, trained, *, nan_from=INF, metrics=(), back=None, end=None, **options):
        """Returns the step that it began with. `trained` may be empty, and may have gaps."""
        with attempts.open(**({"every": 2, "keep": 2, "snapshot_every": None} | options)) as saves:
            state, start = saves.restore(self.state(-1), step=back)
            assert state["w"].tolist()[0] == start - 1
            for step in (step for step in trained if step >= start):
                if end == "sigterm" and step == trained[-1]:
                    signal.raise_signal(signal.SIGTERM)
                state = self.state(step, NAN if step >= nan_from else 0)
                saves.save(step, state, metric=dict(metrics).get(step))
            if end == "crash":
                raise Crash
        return start

    def test_a_save_comes_by_force_by_time_and_on_request(self, attempts, monkeypatch):
        state = self.state(0)
        with attempts.open(every=None, every_seconds=3600) as saves:
            assert [saves.save(0, state), saves.save(1, state, force=True)] == [False, True]
            assert not saves.save(1, state, force=True)
            saves.wait()
            assert saves._storage.folder.latest_step() == 1
        with attempts.open(every=None, every_seconds=0.05) as saves:
            timed = save_until_one_begins(saves, 2, state)
        monkeypatch.setattr(prompts, "LOOK_SECONDS", 0.01)
        with attempts.open(every=None) as saves:
            (attempts.run / "spmd-save-now").touch()
            asked = save_until_one_begins(saves, timed + 1, state)
            saves.wait()
            assert not saves.save(asked + 1, state)
            assert entries(attempts.run) == steps(1, timed, asked)

    def test_every_nth_stays_for_good_though_its_step_was_skipped(self, attempts):
        self.train(attempts, [0, 2, 7, 8], every=None, keep=1, keep_every=3)
        self.train(attempts, [9], keep=1)
        assert entries(attempts.run) == steps(2, 7, 8, 9)

    def test_the_best_survives_restarts_and_can_be_found_and_restored(self, attempts):
        options = {"every": 100, "keep": 1, "best_mode": "max"}
        first = {0: np.float32(1), 1: self.array(3, "bfloat16"), 2: NAN, 3: 2}
        self.train(attempts, range(5), metrics=first, **options)
        self.train(attempts, range(8), metrics={5: 3, 6: INF, 7: 9}, nan_from=7, **options)
        assert entries(attempts.run) == steps(1, 4, 7)
        with self.Checkpointer(attempts.run) as reader:
            assert reader.best() == (1, 3.0)
            assert reader.restore(self.state(-1), step="best")[0]["w"].tolist() == [1, 0]
        assert entries(attempts.run) == steps(1, 4, 7)

    def test_a_metric_may_follow_its_save_and_loading_the_best_loses_no_step(self, attempts):
        with attempts.open(every=2, keep=1) as saves:
            assert saves.best() is None
            for step, loss in enumerate([2, 1, 5]):
                saves.save(step, state := self.state(step))
                saves.save(step, state, metric=loss)
            assert saves.restore(self.state(-1), step="best")[1] == 2
        assert entries(attempts.run) == steps(1, 2)

    def test_no_snapshot_lets_a_restart_pass_a_best_that_was_never_committed(self, attempts):
        def fail(*_):
            raise Crash

        with attempts.open() as saves:
            saves.save(0, self.state(0))
            saves._storage.start_writing = lambda *_: fail
            saves.save(1, self.state(1), metric=1)
            raise Crash
        assert self.train(attempts, [], snapshot_every=1) == 1

    def test_nan_never_pushes_out_the_last_finite_checkpoints(self, attempts, caplog):
        self.train(attempts, range(9), nan_from=4)
        assert entries(attempts.run) == steps(1, 3, 8)
        assert caplog.text.count("is not finite: it has NaN in w. It is saved") == 1
        assert self.train(attempts, [], check_finite=False) == 9
        assert self.train(attempts, range(6)) == 4
        assert attempts.resumed == ("Checkpoint", 4, "checkpoint 8 is not finite: it has NaN in w")
        assert "Resuming from step 3, the last finite state" in caplog.text
        assert entries(attempts.run) == steps(3, 5, "8.not-finite")

    def test_a_run_with_no_finite_checkpoint_starts_over(self, attempts, caplog):
        self.train(attempts, range(2), nan_from=1)
        assert self.train(attempts, range(2)) == 0
        assert "Starting over, since no finite state was saved" in caplog.text
        assert entries(attempts.run) == steps(1, "1.not-finite")

    def test_weights_that_the_very_first_step_turns_to_nan_are_not_taken_as_meant(self, attempts):
        with attempts.open() as saves:
            saves.restore(self.state(-1))
            saves.save(0, self.state(NAN, NAN))
        assert self.train(attempts, []) == 0

    @pytest.mark.parametrize("end", ["crash", "sigterm", "close"])
    def test_nan_never_pushes_out_the_last_finite_snapshot(self, attempts, end, caplog):
        options = {"every": 100, "snapshot_every": 1}
        try:
            self.train(attempts, range(7), nan_from=3, end=end, **options)
        except SystemExit:
            assert end == "sigterm"
        assert self.train(attempts, range(5), end="crash", **options) == 3
        assert "the state of step" in attempts.resumed[2]
        assert "was not finite. Resuming from the snapshot of step 2" in caplog.text
        # The mask is still excused, by what the snapshot said.
        assert self.train(attempts, [], **options) == 5

    def test_what_a_state_held_from_the_start_stays_in_order_after_a_restart(self, attempts):
        def state(best, note):
            return {"best": self.array([best, 0], "float32"), "log": np.full(2, NAN), "note": note}

        for best, note in [(1, 0.0), (INF, NAN), (NAN, 0.0)]:
            with attempts.open(snapshot_every=None) as saves:
                _, start = saves.restore(state(INF, 0.0))
                saves.save(start, state(best, note))
        verdicts = {step: n.fault for step, n in saves._storage.folder.all_notes().items()}
        assert verdicts == {0: "", 1: "", 2: "NaN in best"}

    @pytest.mark.parametrize("beside_arrays", [True, False])
    def test_a_single_number_counts_only_in_a_state_with_no_arrays(self, beside_arrays, attempts):
        def state(total):
            return (self.state(0) if beside_arrays else {}) | {"sum": self.array(total, "float32")}

        with attempts.open(every=2) as saves:
            saves.restore(state(0))
            for step, total in enumerate([0, 1, INF, NAN, NAN]):
                saves.save(step, state(total))
            raise Crash
        with attempts.open() as saves:
            assert (saves.restore(state(0))[1] > 2) == beside_arrays

    def test_a_run_cannot_start_over_from_the_state_that_has_diverged(self, attempts):
        with attempts.open(snapshot_every=None) as saves:
            saves.save(0, self.state(0))
            saves.save(1, diverged := self.state(NAN), force=True)
            with pytest.raises(FloatingPointError, match="NaN in w, and no finite checkpoint"):
                saves.restore(diverged)
            assert saves.restore(self.state(-1))[1] == 0

    def test_a_restart_with_no_steps_left_keeps_its_last_step_and_may_score_it(self, attempts):
        options = {"every": 100, "snapshot_every": 1}
        self.train(attempts, range(2), metrics={1: 5}, **options)
        self.train(attempts, range(6), end="crash", **options)
        with attempts.open(**options) as saves:
            state, start = saves.restore(self.state(-1))
            assert saves.restore(state, step="best")[1] == 2 < start
        with attempts.open(**options) as saves:
            state, again = saves.restore(self.state(-1))
            saves.save(again - 1, state, metric=4)
            assert saves.best() == (start - 1, 4)
            assert saves._storage.folder.step_notes(start - 1).finite

    def test_a_checkpoint_with_no_notes_is_restored_and_pruned_as_ever(self, attempts, caplog):
        self.train(attempts, range(4), nan_from=3)
        for notes in attempts.run.glob("*/spmd-notes.json"):
            notes.unlink()
        assert self.train(attempts, range(8), nan_from=3) == 4
        assert "step 3 has NaN in w, unlike the initial state" in caplog.text
        assert entries(attempts.run) == steps(5, 7)

    def test_a_run_goes_back_once_and_loses_nothing(self, attempts, caplog):
        options = {"keep": 3, "snapshot_every": 1, "end": "crash"}
        self.train(attempts, range(7), **options)
        assert [self.train(attempts, [], back=1, **options) for _ in range(2)] == [2, 2]
        assert entries(attempts.run) == steps(1, 3, 5)
        assert self.train(attempts, [2], back=1, **options) == 2
        assert self.train(attempts, range(6), back=1, **options | {"keep": 1}) == 3
        record = attempts.run / "spmd-went-back-to-1"
        assert entries(attempts.run) == steps(1, 5, "3.abandoned", "5.abandoned", record.name)
        assert f"To go back there again, remove {record}" in caplog.text
        record.unlink()
        assert self.train(attempts, [2], back=1, **options) == 2
        assert "5.abandoned-2" in entries(attempts.run)

    def test_a_kill_while_a_step_is_set_aside_loses_none_of_it(self, attempts, monkeypatch):
        def files(name):
            return {
                path.relative_to(attempts.run / name) for path in attempts.run.glob(f"{name}/**/*")
            }

        def move_one_and_die(source, target):
            monkeypatch.undo()
            os.renames(source, target)
            raise Crash

        self.train(attempts, range(4))
        before = files("3")
        monkeypatch.setattr(folders.os, "renames", move_one_and_die)
        self.train(attempts, [2], back=1)
        assert files("3") != before
        assert self.train(attempts, range(4), back=1) == 2
        assert files("3.abandoned") == before

    def test_a_step_that_cannot_be_gone_back_to_is_an_error_and_never_another(self, attempts):
        self.train(attempts, range(4))
        for name in ("data/metadata", "outline.pt"):
            (attempts.run / "3" / name).unlink(missing_ok=True)
        for step, error, message in [
            (2, FileNotFoundError, "holds no step 2; use one of the steps 3, 1"),
            (3, DamageError, "run/3 is damaged"),
            ("best", FileNotFoundError, "has a metric, so none is the best"),
            ("last", ValueError, "step is 'last'; use a checkpoint's step"),
            (-1, ValueError, "step is -1"),
        ]:
            with pytest.raises(error, match=message):
                self.train(attempts, [], back=step)

    def test_bad_arguments_are_refused_by_name(self, tmp_path, mesh):
        bad = {"every_seconds": NAN, "keep_every": 0, "keep_best": -1, "best_mode": "low"}
        for name, value in bad.items():
            with pytest.raises(ValueError, match=f"{name} is {value!r}; use"):
                self.Checkpointer(tmp_path, **{name: value})
        with self.Checkpointer(tmp_path) as saves:
            for metric, what in [
                (self.array([1, 2], "float32"), r"of shape \[2\]"),
                ({}, "a dict"),
            ]:
                with pytest.raises(ValueError, match=f"metric is {what}; use one number"):
                    saves.save(0, {}, metric=metric)
        assert entries(tmp_path) == set()
