"""Snapshots of a PyTorch state in one process."""

import collections
import json
import tempfile

import numpy as np
import torch
from hypothesis import assume, example, given, settings

from spmd.torch import Checkpointer, Loader, _state
from tests.jobs import env, manifest
from tests.pytorch.inside import test_checkpoint_leaves as leaves
from tests.pytorch.inside.test_local_mode import run
from tests.runtime.launcher import ROOT
from tests.runtime.snapshots import Attempts, SnapshotClaims


class TestTorch(SnapshotClaims):
    Checkpointer, Loader = Checkpointer, Loader

    def array(self, value, size, dtype):
        return torch.full([size], value, dtype=getattr(torch, dtype)).to("xla")


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(leaves.STATES)
@example({"rng": np.random.get_state(), "cpu": torch.get_rng_state(), "empty": torch.ones(0, 3)})
@example([collections.Counter([6]), {1, 2}, torch.bfloat16, torch.device("cpu"), bytearray(b"x")])
@example([torch.rand(3, 2).T, torch.ones(()).expand(2), torch.tensor([1j]).conj()[:0]])
def test_every_leaf_comes_back_with_every_bit(mesh, state):
    assume(not leaves.has_two_leaves_of_one_name(state))
    with tempfile.TemporaryDirectory() as folder:
        attempts = Attempts(Checkpointer, folder)
        restored = attempts.round_trip(state, _state.map_leaves(leaves.blank, state))
        attempts.memory.close()
        assert attempts.resumed == ("Snapshot", 1, "")
    assert _state.map_leaves(leaves.bits, restored) == _state.map_leaves(leaves.bits, state)


def test_a_kill_in_mid_copy_leaves_the_weights_as_they_would_be(tmp_path):
    command = ["python", "-m", "tests.pytorch.programs.snapshots"]
    job = manifest(command=command, devicesPerHost=4, env=env(PYTHONPATH=str(ROOT)))
    code, output = run(tmp_path, job)
    assert code == 0, output
    start, weights, unbroken = json.loads((tmp_path / "facts").read_text())
    assert (start, weights) == (3, unbroken)
