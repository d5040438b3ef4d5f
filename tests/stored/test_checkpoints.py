"""A job resumes under a later `spmd`. PyTorch's sample is read in tests/pytorch/inside."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from spmd.jax import Checkpointer, Loader, make_mesh
from tests.stored import every_sample


@every_sample("jax")
def test_a_jax_checkpoint_gives_back_its_values_and_its_place_in_the_data(sample, tmp_path):
    mesh = make_mesh({"data": 1}, devices=jax.devices()[:1])
    initial = {
        "weights": jnp.zeros((4, 2), device=NamedSharding(mesh, P("data"))),
        "half": jnp.zeros(2, jnp.bfloat16),
        "count": 0,
        "key": jax.random.key(0),
        "losses": (np.zeros(2), 0.0),
    }
    with Checkpointer(shutil.copytree(sample, tmp_path / "run")) as checkpoints:
        state, start = checkpoints.restore(initial)
        assert (start, state["count"], state["half"].tolist()) == (4, 4, [1.5, 1.5])
        assert state["weights"].tolist() == [[17, 8.5], [29, 14.5], [8, 4], [16, 8]]
        assert state["key"] == jax.random.key(5)
        assert (state["losses"][0].tolist(), state["losses"][1]) == ([1, 1], 0.25)

        same = {"shuffle": True, "epochs": None, "start_step": start}
        with pytest.raises(ValueError, match="seed was 7 and is now 8"):
            Loader(np.arange(10), mesh, 4, seed=8, **same)
        step, rows, _ = next(iter(Loader(np.arange(10), mesh, 4, seed=7, **same)))
        assert (step, rows.tolist()) == (4, [1, 6, 2, 3])
        checkpoints.save(step, state)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["3", "4"]
