"""What goes wrong on only one host of several: a program for either framework, and its claims."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from spmd.checkpoints import lock
from tests.runtime.keeping_hosts import Keeping, KeepingHostsClaims
from tests.runtime.launcher import report
from tests.runtime.storage_claims import files_limited_to, numbers

SIZE = 48 * 2**16


class Framework(NamedTuple):
    Checkpointer: type
    split: Callable
    gathered: Callable
    # An array that each host has for itself.
    own: Callable


@contextlib.contextmanager
def reporting(name):
    try:
        yield
    except Exception as error:
        report(**{name: f"{type(error).__name__}: {error}"})


class Accidents:
    def __init__(self, framework, folder, process, barrier):
        self.framework, self.folder = framework, Path(folder)
        self.process, self.barrier = process, barrier

    def meet_all(self, endless_batches):
        Keeping(self).meet_all()
        self.differ()
        self.be_damaged()
        self.find_another_job()
        self.fill_the_disk(endless_batches)

    def open(self, name, **options):
        return self.framework.Checkpointer(self.folder / name, **options)

    def state(self, step):
        return {"w": self.framework.split(numbers(step, SIZE))}

    def differ(self):
        with reporting("position"), self.open("position") as checkpoints:
            checkpoints.save(0, {"same": 1, "position": 100 + self.process})
        with reporting("later"), self.open("later", every=2) as checkpoints:
            for step in range(4):
                drift = (step == 3) * (self.process == 1)
                checkpoints.save(step, {"sums": self.framework.own([1.0, 2.0 + drift])})
        report(committed=[path.parent.name for path in self.folder.glob("later/*/commit*")])

    def be_damaged(self):
        with self.open("damaged", every=1) as checkpoints:
            for step in range(2):
                checkpoints.save(step, self.state(step))
        if self.process == 0:
            theirs = [*self.folder.glob("damaged/1/state/ocdbt.process_1/d/*")]
            theirs += self.folder.glob("damaged/1/tensors/__1_0.distcp")
            os.truncate(max(theirs, key=os.path.getsize), 1000)
        self.barrier()
        with self.open("damaged") as checkpoints:
            state, start = checkpoints.restore(self.state(-1))
            values = self.framework.gathered(state["w"]).tolist()
            checkpoints.save(start, state)
        report(fell_back=[start, values == numbers(0, SIZE).tolist()])
        report(set_aside=sorted(path.name for path in self.folder.glob("damaged/[0-9]*")))

    def find_another_job(self):
        with reporting("in_use"), self.open("in-use") as checkpoints:
            mark = lock.own_mark({})._replace(machine="far", host="other-0")
            if self.process == 0:
                lock.FolderLock(checkpoints._storage.folder, mark).take()
            checkpoints.save(0, {})

    def fill_the_disk(self, endless_batches):
        limit = files_limited_to(2**20) if self.process == 1 else contextlib.nullcontext()
        with limit, reporting("full"), self.open("full", every=1) as checkpoints:
            checkpoints.save(0, self.state(0))
            for _ in endless_batches():
                pass
        self.barrier()
        report(committed_when_full=[str(path) for path in self.folder.glob("full/*/commit*")])


class AccidentClaims(KeepingHostsClaims):
    """A subclass gives the fixture `results`, of each host."""

    def test_a_leaf_that_differs_between_hosts_is_refused_by_name_on_all(self, results):
        for host in results:
            assert re.match(r"DisagreementError: .*state's \W*position\W*, but", host["position"])
            assert re.search(r"100 \(process 0 on .*101 \(process 1 on", host["position"])

    def test_a_leaf_that_comes_to_differ_is_refused_when_a_save_is_due(self, results):
        for host in results:
            assert re.search(
                r"sums.* with checksum \w+ \(process 1 on \S+\) against", host["later"]
            )
            assert host["committed"] == ["1"]

    def test_damage_to_one_hosts_file_sends_all_back_to_the_step_before(self, results):
        for host in results:
            assert (host["fell_back"], host["set_aside"]) == ([1, True], ["0", "1", "1.damaged"])

    def test_all_hosts_hear_that_another_job_has_the_folder(self, results):
        for host in results:
            assert re.search("another job is saving checkpoints to .*/in-use, from", host["in_use"])

    def test_one_hosts_failed_write_is_raised_on_all_with_no_further_save(self, results):
        for host in results:
            assert re.search(
                r"process 1 on \S+ could not write \S+/full/0: .*too large", host["full"]
            )
            assert host["committed_when_full"] == []
        assert sum(host["full"].startswith("PeerError") for host in results) == len(results) - 1
