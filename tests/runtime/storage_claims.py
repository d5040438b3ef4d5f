"""What holds for both frameworks' checkpoints, on disk and in a bucket, on one host."""

import collections
import contextlib
import errno
import os
import resource
import signal
import subprocess
import sys
import time
import uuid

import numpy as np
import pytest

from spmd.checkpoints import lock, prompts
from spmd.checkpoints.reading import DamageError
from spmd.checkpoints.writer import Writer
from tests.runtime.launcher import ROOT
from tests.runtime.stores import THEIRS, InBucket, OnDisk, entries

HARMS = {
    "truncated": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "removed": lambda data: None,
}


def numbers(step, size=4000):
    """They do not compress, and are too many for Orbax to keep in its index."""
    return np.random.default_rng(step + 1).random(size, np.float32)


def step_of(store, step):
    return {name: data for name, data in store.files().items() if name.startswith(f"{step}/")}


def copy_of(files, store):
    for name, data in files.items():
        if data is not None:
            store.put(name, data)
    return store


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def refusing(store, refusal):
    before, store.served.refusal = store.served.refusal, refusal
    try:
        yield
    finally:
        store.served.refusal = before


class StorageClaims:
    """A subclass gives `Checkpointer`, `COMMIT`, `state(numbers, step)` and `opened(state)`."""

    @pytest.fixture
    def new_store(self, request, tmp_path):
        served = getattr(request.config, "served", None)
        if served is None:
            return lambda: OnDisk(tmp_path / uuid.uuid4().hex)
        return lambda: InBucket(served, uuid.uuid4().hex)

    @pytest.fixture
    def store(self, new_store):
        return new_store()

    def state_at(self, step, size=4000):
        return self.state(numbers(step, size), step)

    def count(self, directory, last):
        """Resumes, checks every value, and saves each step up to `last`. Returns its first step."""
        with self.Checkpointer(directory, every=1, keep=2) as checkpoints:
            state, start = checkpoints.restore(self.state_at(-1))
            assert self.opened(state) == (numbers(start - 1).tolist(), start - 1)
            for step in range(start, last + 1):
                checkpoints.save(step, self.state_at(step))
        return start

    def die_before_committing(self, directory, last):
        """The main program of a subclass's module."""
        self.count(directory, last - 1)
        Writer.before_commit = lambda self: os.kill(os.getpid(), signal.SIGKILL)
        self.count(directory, last)

    def test_a_loop_that_calls_save_at_every_tenth_step_resumes_from_the_last_call(self, store):
        def crash_at_45():
            with self.Checkpointer(store.directory, every=10) as checkpoints:
                for step in range(45):
                    if step % 10 == 0:
                        checkpoints.save(step, self.state_at(step))
                raise KeyError

        with pytest.raises(KeyError):
            crash_at_45()
        assert entries(store) == {"20", "30", "40"}
        assert self.count(store.directory, 0) == 41

    @pytest.mark.slow
    def test_a_job_killed_in_mid_save_is_resumed_and_others_files_stay_whole(self, store):
        copy_of(THEIRS, store)
        command = [sys.executable, "-m", type(self).__module__, store.directory, "3"]
        killed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        assert step_of(store, 3)
        assert lock.marks_among(store.files())
        assert [self.count(store.directory, last) for last in (4, 6)] == [3, 5]
        assert THEIRS.items() <= store.files().items()
        assert entries(store, but=THEIRS) == {"5", "6"}

    @pytest.mark.slow
    @pytest.mark.parametrize("harm", HARMS)
    def test_harm_to_any_one_file_never_gives_a_wrong_state_or_loses_a_byte(
        self, harm, store, new_store, caplog
    ):
        self.count(store.directory, 1)
        files, starts = store.files(), {}
        for name in step_of(store, 1):
            if (harm, name) == ("removed", f"1/{self.COMMIT}"):
                continue  # That is a save that was never finished.
            harmed = copy_of(files | {name: HARMS[harm](files[name])}, new_store())
            before = harmed.files()
            caplog.clear()
            starts[name] = self.count(harmed.directory, -1)
            assert harmed.files() == before
            assert ("/1 is damaged" in caplog.text) == (starts[name] == 1), name
            if starts[name] == 1:
                assert [self.count(harmed.directory, last) for last in (1, -1)] == [1, 2]
                aside = {
                    n.replace(".damaged", ""): x for n, x in step_of(harmed, "1.damaged").items()
                }
                assert aside == {n: x for n, x in before.items() if n.startswith("1/")}
        assert set(starts.values()) <= {1, 2}
        assert list(starts.values()).count(1) >= 3, starts

    def test_no_folder_is_renamed_since_a_mounted_bucket_cannot_do_that(self, store, monkeypatch):
        def for_files_only(rename):
            def renaming(source, target):
                if os.path.isdir(source):
                    raise OSError(errno.EMFILE, "as gcsfuse says")
                rename(source, target)

            return renaming

        for name in ("rename", "replace"):
            monkeypatch.setattr(os, name, for_files_only(getattr(os, name)))
        self.count(store.directory, 2)
        for name in step_of(store, 2):
            if name.endswith("metadata"):
                store.put(name, b"")
        assert self.count(store.directory, 3) == 2
        assert entries(store) == {"2.damaged", "2", "3"}

    def test_a_step_with_every_file_empty_is_set_aside_even_after_two_restores(self, store):
        self.count(store.directory, 1)
        copy_of(dict.fromkeys(step_of(store, 1), b""), store)
        with self.Checkpointer(store.directory) as checkpoints:
            assert [checkpoints.restore(self.state_at(-1))[1] for _ in range(2)] == [1, 1]
            checkpoints.save(1, self.state_at(1))
        assert entries(store) == {"0", "1", "1.damaged"}

    def test_a_reader_gets_the_newest_step_though_the_one_that_it_first_saw_is_gone(self, store):
        self.count(store.directory, 0)
        with self.Checkpointer(store.directory) as reader:
            self.count(store.directory, 2)
            assert self.opened(reader.restore(self.state_at(-1))[0])[1] == 2

    def test_a_step_whose_save_failed_may_be_saved_again(self, store, monkeypatch):
        with self.Checkpointer(store.directory, every=1) as checkpoints:
            with monkeypatch.context() as patch:
                patch.setattr(Writer, "before_commit", lambda self: 1 / 0)
                checkpoints.save(0, self.state_at(0))
                with pytest.raises(OSError, match="division by zero"):
                    checkpoints.restore(self.state_at(-1))
            checkpoints.save(0, self.state_at(0))
        assert self.count(store.directory, 0) == 1

    def test_having_no_whole_checkpoint_is_an_error_and_changes_nothing(self, store):
        self.count(store.directory, 1)
        for name, data in store.files().items():
            if name.endswith("metadata"):
                store.put(name, data[:5])
        before = store.files()
        with pytest.raises(DamageError, match=r"no checkpoint in .* is whole: step 1 .*; step 0"):
            self.count(store.directory, 3)
        assert store.files() == before

    @pytest.mark.slow
    def test_a_file_that_cannot_be_read_just_now_is_not_damage(self, store):
        self.count(store.directory, 1)
        before, failures = store.files(), 0
        for name in step_of(store, 1):
            with self.unreadable(store, name):
                try:
                    start = self.count(store.directory, -1)
                except Exception as error:
                    start, failures = type(error), failures + 1
            assert start not in (0, 1, DamageError, AssertionError), name
        assert failures >= 3
        assert store.files() == before

    @contextlib.contextmanager
    def unreadable(self, store, name):
        if isinstance(store, InBucket):
            path = f"/o/{store.prefix}{name}"
            with refusing(store, lambda _, url, body: url.split("?")[0].endswith(path) and 403):
                yield
            return
        file = store.directory / name
        data = file.read_bytes()
        file.unlink()
        file.symlink_to(file)  # Even root cannot open this.
        yield
        file.unlink()
        file.write_bytes(data)

    def test_a_failed_save_is_raised_without_waiting_for_the_next_one(self, store):
        def train(checkpoints):
            checkpoints.save(10**6 - 1, self.state_at(0, 2**20))
            small = self.state_at(0)
            for step in range(10**6, 10**6 + 10_000):
                checkpoints.save(step, small)
                time.sleep(0.01)

        self.count(store.directory, 0)
        in_bucket = isinstance(store, InBucket)
        with (
            refusing(store, lambda method, url, body: len(body) > 2**20 and 403)
            if in_bucket
            else files_limited_to(2**20),
            pytest.raises(OSError, match=r"process 0 on .* could not write .*/999999: ") as caught,
            self.Checkpointer(store.directory, every=10**6) as checkpoints,
        ):
            train(checkpoints)
        assert ("Forbidden" if in_bucket else "File too large") in str(caught.value)
        assert self.count(store.directory, 2) == 1
        assert entries(store) == {"1", "2"}

    def another_jobs_lock(self, store):
        with self.Checkpointer(store.directory) as checkpoints:
            folder = checkpoints._storage.folder
        mark = lock.own_mark({"SPMD_JOB_ID": "other"})._replace(machine="far", host="other-0")
        return lock.FolderLock(folder, mark)

    def test_a_second_job_may_read_a_live_jobs_folder_but_not_save_there(self, store, monkeypatch):
        monkeypatch.setattr(lock, "BEAT_SECONDS", 0.3)
        self.count(store.directory, 0)
        (theirs := self.another_jobs_lock(store)).take()
        assert self.count(store.directory, 0) == 1
        message = f"another job is saving checkpoints to {store.directory}, from other-0"
        with pytest.raises(RuntimeError, match=message):
            self.count(store.directory, 1)
        theirs.renew()
        theirs.release()
        assert entries(store) == {"0"}

    @pytest.mark.parametrize("is_an_earlier_attempt", [False, True])
    def test_a_job_that_died_elsewhere_does_not_lock_out_the_next(
        self, is_an_earlier_attempt, store, monkeypatch
    ):
        monkeypatch.setenv("SPMD_JOB_ID", "other" if is_an_earlier_attempt else "new")
        monkeypatch.setattr(lock, "DEAD_AFTER_SECONDS", 10**6 if is_an_earlier_attempt else 0.1)
        (theirs := self.another_jobs_lock(store)).take()
        theirs.abandon()
        assert self.count(store.directory, 0) == 0
        assert entries(store) == {"0"}

    def test_a_job_that_was_only_held_up_stops_once_another_has_its_folder(
        self, store, monkeypatch
    ):
        monkeypatch.setattr(lock, "BEAT_SECONDS", 10**6)
        monkeypatch.setattr(lock, "DEAD_AFTER_SECONDS", 0.1)
        ours = self.Checkpointer(store.directory, every=2)
        ours.save(0, self.state_at(0))
        (theirs := self.another_jobs_lock(store)).take()
        lost = pytest.raises(RuntimeError, match=f"another job has taken over {store.directory}")
        with lost, ours:
            ours.save(1, self.state_at(1))
        theirs.release()
        assert entries(store) == set()

    def test_a_job_does_not_save_over_what_another_saved_since_it_resumed(self, store):
        with self.Checkpointer(store.directory) as late:
            late.restore(self.state_at(-1))
            self.count(store.directory, 1)
            with pytest.raises(RuntimeError, match="latest step was None and is now 1"):
                late.save(0, self.state_at(0))
        assert entries(store) == {"0", "1"}


class BucketClaims(StorageClaims):
    def test_a_request_a_late_metric_and_a_way_back_that_was_cut_short_work(
        self, store, monkeypatch
    ):
        monkeypatch.setattr(prompts, "LOOK_SECONDS", 0.01)
        with self.Checkpointer(store.directory, every=None, keep=1) as checkpoints:
            checkpoints.save(0, self.state_at(0), force=True)
            checkpoints.save(0, self.state_at(0), metric=1)
            checkpoints.save(1, state := self.state_at(1))
            store.put(prompts.REQUEST, b"")
            while not checkpoints.save(1, state):
                time.sleep(0.01)
        assert entries(store) == {"0", "1"}
        before = step_of(store, 1)
        store.put(".spmd-moving-1.abandoned", b"")
        store.put(f"1.abandoned/{self.COMMIT}", before[f"1/{self.COMMIT}"])
        store.remove(f"1/{self.COMMIT}")
        with self.Checkpointer(store.directory) as checkpoints:
            assert checkpoints.best() == (0, 1.0)
            checkpoints.save(checkpoints.restore(state, step=0)[1], state)
        assert entries(store) == {"0", "1", "1.abandoned", "spmd-went-back-to-0"}
        aside = step_of(store, "1.abandoned")
        assert {name.replace(".abandoned", ""): data for name, data in aside.items()} == before

    @pytest.mark.parametrize("status", [429, 503])
    def test_a_bucket_that_is_busy_now_and_then_loses_nothing(self, status, store):
        refused = collections.Counter()

        def once_for_each_kind_and_client(method, url, body):
            kind = (method, url.split("/")[1], "alt=media" in url, "prefix=" in url, "/d/" in url)
            refused[kind] += 1
            return refused[kind] == 1 and status

        with refusing(store, once_for_each_kind_and_client):
            assert self.count(store.directory, 2) == 0
        assert len(refused) >= 5
        refused.clear()
        with refusing(store, once_for_each_kind_and_client):
            assert self.count(store.directory, 3) == 3
        assert entries(store) == {"2", "3"}

    def test_a_bucket_that_cannot_be_listed_is_not_taken_for_an_empty_one(self, store):
        self.count(store.directory, 0)
        for listed in (store.prefix, f"{store.prefix}0/"):

            def refusal(method, url, body, listed=listed):
                return f"prefix={listed}&" in f"{url}&" and 403

            with refusing(store, refusal), pytest.raises(OSError, match="Forbidden"):
                self.count(store.directory, 0)
        assert self.count(store.directory, 0) == 1


# Only the process that `tests.runtime.stores` starts has a bucket.
Claims = BucketClaims if "STORAGE_EMULATOR_HOST" in os.environ else StorageClaims
