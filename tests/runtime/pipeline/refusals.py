"""What a pipeline refuses, and the fix that it names. It needs eight devices."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from spmd.jax import pipeline
from tests.runtime.pipeline.models import (
    assert_close,
    batch,
    mesh_of,
    mlp,
    normal,
    on_stages,
    put,
    stack,
)

IN_ROUNDS = jax.tree.map(lambda w: w.reshape(2, 3, *w.shape[1:]), stack(6))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"axis": "pp"},
            "no axis 'pp' to put stages on; add one, or set axis to one of stage, data",
        ),
        ({"microbatches": 0}, "microbatches is 0; use a whole number, 1 or more"),
        ({"microbatches": 5}, "use 4 or 6 for microbatches, or a batch of 45 or 50"),
        ({"microbatches": 16, "batch_axes": "data"}, "over 2 data shards; use 12 or 24 for"),
        ({"params": stack(6)}, "6 layers does not split over 4 stages; use 4 or 8 layers, or a"),
        ({"params": {}}, "params holds no arrays"),
        ({"params": stack() | {"bias": np.ones(3)}}, "params['down'] has shape (8, 36, 14), and"),
        ({"x": (batch(), 0.0)}, "x[1] has shape (), and x[0] has (48, 5, 14); dimension 0 of"),
        ({"extras": {"mask": np.ones((5, 5))}}, "extras['mask'] has shape (5, 5), and x has"),
        ({"extras": (batch(),)}, "extras is a tuple; use a dict"),
        ({"extras": {"key": batch()}, "key": 0}, "would get `key` twice"),
        ({"key": 0}, "key is 0; use one key"),
        ({"remat": "full"}, "remat is 'full'; use True, False or one of jax.checkpoint_policies"),
        ({"rounds": 2}, "keep each array as w.reshape(2, -1, *w.shape[1:]), sharded as"),
        ({"rounds": 2, "params": IN_ROUNDS}, "4 stages in each of 2 rounds; use 8 layers, or a"),
        ({"rounds": 2, "microbatches": 6}, "a multiple of the 4 stages, and is 6; use 4 or 8"),
        ({"batch_axes": "stage"}, "name only axes among ['data'], each once"),
        ({"batch_axes": "data", "replica_axes": "x"}, "put the replica axes first in batch_axes"),
        (
            {"layer": lambda w, x: x @ w["up"]},
            "takes float32[12, 5, 14] and returns float32[12, 5, 36]",
        ),
        ({"layer": lambda w, x: (x, None)}, "the same structure, shapes and dtypes"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_a_mistake_is_refused_with_its_fix(changes, words):
    mesh = mesh_of(stage=4, data=2)
    call = {"layer": mlp, "params": stack(), "x": batch(), "mesh": mesh, "microbatches": 4}
    with pytest.raises((ValueError, TypeError), match=re.escape(words)):
        pipeline(**call | changes)


@pytest.mark.parametrize("hidden", [16, 36], ids=["square", "oblong"])
@pytest.mark.parametrize("kind", [list, dict])
def test_layers_that_are_not_stacked_get_a_fix_that_works(kind, hidden):
    layers = [
        {"up": normal(16, hidden, seed=i, scale=0.2), "down": normal(hidden, 16, scale=0.2)}
        for i in range(4)
    ]
    params = layers if kind is list else {f"layer_{i}": one for i, one in enumerate(layers)}
    x, mesh = normal(8, 16), mesh_of(stage=2)
    with pytest.raises(Exception, match="The 4 entries of params have the same shapes") as raised:
        pipeline(mlp, params, x, mesh, microbatches=2)
    fix = raised.value.__notes__[-1].partition("order: ")[2]
    stacked = eval(fix, {"jax": jax, "jnp": jax.numpy, "params": params})
    wanted = functools.reduce(lambda x, weights: mlp(weights, x), layers, x)
    assert_close(pipeline(mlp, stacked, x, mesh, microbatches=2), wanted)


def test_a_stack_whose_entries_differ_is_not_said_to_be_unstacked():
    with pytest.raises(KeyError) as raised:
        pipeline(lambda w, x: w["gate"], stack(), batch(), mesh_of(stage=2), microbatches=2)
    assert "entries of params" not in str(getattr(raised.value, "__notes__", ""))


def test_explicit_axes_say_by_themselves_how_the_rows_are_split():
    mesh = mesh_of(AxisType.Explicit, stage=2, data=4)
    with pytest.raises(ValueError, match="over 4 data shards; use 6 or 12 for microbatches"):
        pipeline(mlp, on_stages(stack(), mesh), put(batch(), mesh, "data"), mesh, microbatches=8)
    with pytest.raises(ValueError, match="every stage needs all of them"):
        pipeline(mlp, stack(), put(batch(), mesh, "stage"), mesh, microbatches=2, batch_axes="data")
