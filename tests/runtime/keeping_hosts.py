"""Saves that several hosts must agree on: a program for either framework, and its claims."""

import os
import time
from unittest import mock

import numpy as np

from spmd.checkpoints import prompts
from spmd.errors import DisagreementError
from tests.runtime.keeping_claims import entries
from tests.runtime.launcher import report
from tests.runtime.snapshots import Attempts, Crash


class Keeping:
    """`host` is the Accidents of this process, whose start it shares."""

    def __init__(self, host):
        self.host = host

    def meet_all(self):
        self.save_unasked()
        self.keep_the_best()
        self.meet_a_nan()

    def state(self, step, *, has_nan=False):
        """The NaN is made on the devices, since JAX refuses to place one."""
        weights = self.host.framework.split(np.array([step] * 47 + [0], np.float32))
        return {"w": weights / weights if has_nan else weights}

    def save_unasked(self):
        """The hosts go at different paces, and only the first one's clock moves."""
        host, state = self.host, self.state(0)

        def first_two(name, before_each=lambda: None, **options):
            begun, step = [], 0
            with host.open(name, every=None, **options) as checkpoints:
                while len(begun) < 2:
                    before_each()
                    while not checkpoints.save(step := step + 1, state):
                        time.sleep(0.02 * (1 + host.process))
                    checkpoints.wait()
                    begun.append(step)
            report(**{name: [begun, sorted(map(int, entries(host.folder / name)))]})

        def ask():
            if host.process == 1:
                (host.folder / "asked" / prompts.REQUEST).touch()

        clock = mock.Mock(monotonic=time.monotonic if host.process == 0 else lambda: 0)
        with mock.patch.multiple(prompts, time=clock, LOOK_SECONDS=0.05):
            first_two("timed", every_seconds=0.2)
            first_two("asked", ask)

    def keep_the_best(self):
        host = self.host
        for losses in ({0: 1.0, 1: 2.0}, {2: 1.5, 3: np.nan}):
            with host.open("best", keep=1) as checkpoints:
                for step, loss in losses.items():
                    checkpoints.save(step, self.state(step), metric=loss + 1e-9 * host.process)
        try:
            with host.open("best") as checkpoints:
                report(best=[checkpoints.best(), sorted(entries(host.folder / "best"))])
                checkpoints.save(4, self.state(4), metric=host.process)
        except DisagreementError as error:
            report(metrics_differ=str(error))
        host.barrier()

    def meet_a_nan(self):
        """It is in the last shard alone, from step 3 on."""
        host, resumes = self.host, []
        attempts = Attempts(host.framework.Checkpointer, host.folder / f"notes-{host.process}")

        def train(until, back=None, **options):
            with attempts.open(host.folder / "nan", every=2, keep=1, **options) as checkpoints:
                state, start = checkpoints.restore(self.state(-1), step=back)
                values = host.framework.gathered(state["w"]).tolist()
                resumes.append([*attempts.resumed, values == [start - 1] * 47 + [0]])
                for step in range(start, until):
                    checkpoints.save(step, self.state(step, has_nan=step >= 3))
                checkpoints.wait()
                if checkpoints._snapshots:
                    checkpoints._snapshots._taker.wait()
                host.barrier()
                raise Crash
            host.barrier()

        train(6)
        train(0)
        train(0, snapshot_every=None)
        train(0, back=1)
        train(3, back=1)
        train(0, back=1)
        attempts.memory.close()
        report(after_nan=resumes, nan_folder=sorted(os.listdir(host.folder / "nan")))


class KeepingHostsClaims:
    """A subclass gives the fixture `results`, of each host."""

    def test_all_hosts_save_the_same_steps_by_time_and_on_request(self, results):
        for name in ("timed", "asked"):
            begun = results[0][name][0]
            assert [host[name] for host in results] == [[begun, begun]] * len(results)

    def test_all_hosts_keep_the_same_best_and_refuse_metrics_that_differ(self, results):
        for host in results:
            assert host["best"] == [[0, 1.0], ["0", "3"]]
            assert "hosts disagree on the metric: 0.0 (process 0" in host["metrics_differ"]

    def test_a_nan_in_one_host_s_shard_sends_all_to_the_last_finite_state(self, results):
        stored = "checkpoint 5 is not finite: it has NaN in w"
        for host in results:
            assert host["after_nan"][1:3] == [
                ["Snapshot", 3, f"{stored}; the state of step 5 was not finite", True],
                ["Checkpoint", 2, stored, True],
            ]

    def test_all_hosts_go_back_once_and_no_snapshot_wins_over_that(self, results):
        back = ["Checkpoint", 2, "went back to step 1, as the script asked", True]
        for host in results:
            assert host["after_nan"][3:] == [back, back, ["Snapshot", 3, "", True]]
            assert host["nan_folder"] == ["1", "5.abandoned", "spmd-went-back-to-1"]
