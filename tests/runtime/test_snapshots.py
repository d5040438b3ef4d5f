"""Snapshots of a JAX state in one process."""

import tempfile

import jax
import jax.numpy as jnp
from hypothesis import given, settings

from spmd.jax import Checkpointer, Loader
from tests.runtime import test_checkpoint_leaves as leaves
from tests.runtime.snapshots import Attempts, Crash, SnapshotClaims


class TestJax(SnapshotClaims):
    Checkpointer, Loader = Checkpointer, Loader

    def array(self, value, size, dtype):
        return leaves.on_mesh(jnp.full(size, value, dtype))


@settings(max_examples=25)
@given(leaves.STATES)
def test_every_leaf_comes_back_with_every_bit(state):
    with tempfile.TemporaryDirectory() as folder:
        attempts = Attempts(Checkpointer, folder)
        restored = attempts.round_trip(state, jax.tree.map(leaves.blank, state))
        attempts.memory.close()
        assert attempts.resumed == ("Snapshot", 1, "")
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    before, after = ([*map(leaves.bits, jax.tree.leaves(each))] for each in (state, restored))
    assert after == before


def test_a_step_can_still_reuse_the_memory_of_a_donated_state(tmp_path):
    attempts = Attempts(Checkpointer, tmp_path)
    step = jax.jit(lambda weights: weights + 1, donate_argnums=0)
    with attempts.open() as checkpoints:
        weights = step(leaves.on_mesh(jnp.zeros(2**16, jnp.bfloat16)))
        place = weights.unsafe_buffer_pointer()
        checkpoints.save(0, weights)
        weights = step(weights)
        assert weights.unsafe_buffer_pointer() == place
        raise Crash
    with attempts.open() as checkpoints:
        assert set(checkpoints.restore(weights)[0].tolist()) == {1}
        raise Crash
    attempts.memory.close()
