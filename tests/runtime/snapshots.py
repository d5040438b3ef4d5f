"""Attempts within one process, on a supervisor's real memory, and what both frameworks promise."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from spmd.loop import current
from spmd.loop.reporting import Reporter
from spmd.loop.training import TrainingLoop
from spmd_supervisor.command.kept_snapshots import KeptSnapshots
from spmd_supervisor.joining import memory
from spmd_supervisor.protocol import notes, wire
from spmd_supervisor.protocol.setup import SECRET_VARIABLE, Setup


class Crash(Exception):
    pass


class Memory:
    """What one host's supervisor lends."""

    def __init__(self, secret="secret"):
        with mock.patch.dict(os.environ, {SECRET_VARIABLE: secret}):
            self.kept = KeptSnapshots(Setup(1))

    def variables(self, *, distrust=False):
        order = wire.Order(1, wire.RUN, distrust_snapshots=distrust)
        return self.kept.variables(order, 0, {}) | {"SPMD_ATTEMPT": "1", "SPMD_JOB_ID": "job"}

    @property
    def used(self):
        folder, _, *numbers = self.variables()["SPMD_SNAPSHOT_MEMORY"].split()
        return sum(os.stat(f"{folder}/{number}").st_blocks * 512 for number in numbers)

    def close(self):
        self.kept.close()


class Attempts:
    def __init__(self, checkpointer, folder):
        self.checkpointer, self.folder, self.memory = checkpointer, Path(folder), Memory()
        self.folder.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def open(self, directory=None, *, distrust=False, env=(), **options):
        """A Checkpointer in a new attempt, which `raise Crash` ends."""
        (self.folder / notes.RESUMED).unlink(missing_ok=True)
        loop = TrainingLoop(Reporter({notes.FOLDER_VARIABLE: str(self.folder)}))
        options = {"every": 1000, "snapshot_every": 1} | options
        with (
            mock.patch.dict(os.environ, self.memory.variables(distrust=distrust) | dict(env)),
            mock.patch.object(current, "_LOOP", loop),
            contextlib.suppress(Crash),
            self.checkpointer(directory or self.folder / "run", **options) as checkpoints,
        ):
            yield checkpoints

    @property
    def resumed(self):
        resume = wire.decode(wire.Resume, (self.folder / notes.RESUMED).read_bytes())
        return resume.origin, resume.step, resume.note

    def round_trip(self, saved, like, **options):
        with self.open() as checkpoints:
            checkpoints.restore(like)
            checkpoints.save(0, saved)
            raise Crash
        with self.open() as checkpoints:
            state, _ = checkpoints.restore(like, **options)
            raise Crash
        return state


def die_in_the_next_copy():
    """By SIGKILL, with one piece of the snapshot written and the others not."""
    copy = np.copyto

    def copy_and_die(*arguments):
        copy(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    np.copyto = copy_and_die


def limit_memory(monkeypatch, folder, limit, usage):
    """The files of a container's cgroup, in either version."""
    (folder / "memory").mkdir(parents=True)
    for name, value in {
        "memory.max": limit,
        "memory.current": usage,
        "memory.stat": "active_file 0\ninactive_file 0",
        "memory/memory.limit_in_bytes": limit,
        "memory/memory.usage_in_bytes": usage,
        "memory/memory.stat": "total_active_file 0\ntotal_inactive_file 0",
    }.items():
        (folder / name).write_text(f"{value}\n")
    monkeypatch.setattr(memory, "_CGROUPS", str(folder))


class SnapshotClaims:
    """A subclass gives `Checkpointer`, `Loader` and `array(value, size, dtype)`."""

    @pytest.fixture
    def attempts(self, tmp_path, mesh):
        attempts = Attempts(self.Checkpointer, tmp_path)
        yield attempts
        attempts.memory.close()

    def state(self, step, size=8, dtype="float32"):
        return {"w": self.array(step, size, dtype), "step": step}

    def train(self, attempts, until, *, crash=True, size=8, **options):
        """Where it resumed from."""
        with attempts.open(**options) as checkpoints:
            state, start = checkpoints.restore(self.state(-1, size))
            assert (state["step"], state["w"].tolist()) == (start - 1, [start - 1] * size)
            for step in range(start, until):
                checkpoints.save(step, self.state(step, size))
            if crash:
                raise Crash
        return attempts.resumed

    def test_the_newer_of_snapshot_and_checkpoint_wins_and_an_end_frees_the_memory(self, attempts):
        assert self.train(attempts, 5, snapshot_every=2, env={"SPMD_ATTEMPT": "0"})[2] == ""
        assert self.train(attempts, 8, snapshot_every=3, every=8) == ("Snapshot", 4, "")
        assert self.train(attempts, 12) == ("Checkpoint", 8, "")
        assert attempts.memory.used > 0
        # It has nothing left to train, and no checkpoint has its state yet.
        assert self.train(attempts, 12, crash=False) == ("Snapshot", 12, "")
        assert attempts.memory.used == 0
        assert self.train(attempts, 12, snapshot_every=None) == ("Checkpoint", 12, "")

    def test_a_poisoned_state_is_dropped_when_the_operator_distrusts_it(self, attempts, caplog):
        self.train(attempts, 6, every=4)
        origin, step, note = self.train(attempts, 0, distrust=True)
        assert (origin, step, attempts.memory.used) == ("Checkpoint", 4, 0)
        assert "failed without progress" in note
        assert f"{note}. Resuming from checkpoint 3 instead" in caplog.text
        self.train(attempts, 3, directory=attempts.folder / "new")
        assert self.train(attempts, 0, directory=attempts.folder / "new", distrust=True)[1] == 0
        assert f"{note}. Starting over instead" in caplog.text

    def test_too_little_memory_leaves_the_checkpoints(self, attempts, monkeypatch, caplog):
        limit_memory(monkeypatch, attempts.folder / "cgroup", 10**8, 9 * 10**7)
        self.train(attempts, 3, size=10**6, every=2)
        assert attempts.memory.used == 0
        assert "which has 10 MB free of 100 MB and must keep 10 MB; give it more" in caplog.text
        assert self.train(attempts, 0, size=10**6)[:2] == ("Checkpoint", 2)

    def test_snapshots_of_another_job_folder_or_model_are_not_used(self, attempts):
        self.train(attempts, 5)
        other = attempts.folder / "other"
        assert (
            f"another folder, {attempts.folder}/run" in self.train(attempts, 9, directory=other)[2]
        )
        assert self.train(attempts, 0, env={"SPMD_JOB_ID": "else"}) == (
            "Nothing",
            0,
            "the snapshots in memory are of another job",
        )
        assert self.train(attempts, 0, directory=other) == ("Snapshot", 9, "")
        assert self.train(attempts, 0) == ("Snapshot", 5, "")
        origin, _, note = self.train(attempts, 0, size=4)
        assert (origin, "w is [8] there and [4] here" in note) == ("Nothing", True)

    def test_a_cast_that_changes_values_needs_leave(self, attempts):
        saved = {"w": self.array(1 / 3, 8, "float32")}
        narrow = attempts.round_trip(saved, {"w": self.array(0, 8, "float16")})
        assert (narrow["w"].tolist(), "allow_cast=True" in attempts.resumed[2]) == ([0] * 8, True)
        narrow = attempts.round_trip(saved, narrow, allow_cast=True)
        assert narrow["w"].tolist() == [float(np.float16(1 / 3))] * 8

    def test_a_resume_keeps_the_rules_on_steps_and_data_and_saves_on_sigterm(self, attempts, mesh):
        def loader(**options):
            return self.Loader(np.arange(64), mesh, 8, shuffle=True, **options)

        with attempts.open() as checkpoints:
            for step, _, _ in loader(seed=1):
                checkpoints.save(step, self.state(step))
                if step == 4:
                    raise Crash
        with attempts.open() as checkpoints:
            _, start = checkpoints.restore(self.state(-1))
            with pytest.raises(ValueError, match="a snapshot already holds step 4"):
                checkpoints.save(0, self.state(0))
            with pytest.raises(ValueError, match=r"after step 4 .* seed was 1 and is now 2"):
                loader(seed=2, start_step=start)
            signal.raise_signal(signal.SIGTERM)
            with pytest.raises(SystemExit):
                next(iter(loader(seed=1, start_step=start)))
        with attempts.open(snapshot_every=None) as checkpoints:
            assert checkpoints.restore(self.state(-1))[0]["w"].tolist() == [4] * 8
            with pytest.raises(ValueError, match="seed was 1 and is now 2"):
                loader(seed=2, start_step=5)

    def test_a_snapshot_stands_in_for_a_damaged_checkpoint(self, attempts):
        self.train(attempts, 4, every=4)
        for part in ("state", "tensors"):
            shutil.rmtree(attempts.folder / "run/3" / part, ignore_errors=True)
        assert self.train(attempts, 4, crash=False) == ("Snapshot", 4, "")
        assert (attempts.folder / "run/3.damaged").exists()
        assert self.train(attempts, 0) == ("Checkpoint", 4, "no host holds a snapshot")

    def test_a_restore_in_mid_run_goes_back_to_the_checkpoint(self, attempts):
        with attempts.open(every=2) as checkpoints:
            for step in range(3):
                checkpoints.save(step, self.state(step))
            assert checkpoints.restore(self.state(-1))[1] == 2
            raise Crash
        assert self.train(attempts, 0)[:2] == ("Checkpoint", 2)

    def test_without_a_supervisors_memory_it_warns_once_and_goes_on(self, attempts, caplog):
        self.train(attempts, 3, crash=False, env={"SPMD_SNAPSHOT_MEMORY": ""})
        assert caplog.text.count("no supervisor lends it memory") == 1
        with (attempts.folder / "theirs").open("w+") as theirs:
            wrong = {"SPMD_SNAPSHOT_MEMORY": "/proc/self/fd" + f" {theirs.fileno()}" * 5}
            origin, step, note = self.train(attempts, 4, env=wrong)
            assert (origin, step, theirs.read()) == ("Checkpoint", 3, "")
        assert "is not a supervisor's memory" in note
        with pytest.raises(ValueError, match="snapshot_every is 0"):
            self.Checkpointer(attempts.folder, snapshot_every=0)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
