"""A pipeline computes what the plain model does. `test_pipeline.py` runs this on eight devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from spmd.jax import pipeline
from tests.runtime.pipeline.models import (
    CONTEXT,
    ROWS,
    WIDTH,
    assert_close,
    batch,
    mesh_of,
    mlp,
    normal,
    on_stages,
    plain,
    put,
    stack,
    with_gradients,
)

BOTH = ("data", "fsdp")
DOTS = jax.checkpoint_policies.dots_saveable


@functools.cache
def plain_gradients():
    return with_gradients(functools.partial(plain, mlp))(stack(), batch())


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"stage": 1}, {"microbatches": 3}),
        ({"stage": 8}, {"microbatches": 1}),
        ({"data": 2, "stage": 4}, {"microbatches": 6, "batch_axes": "data", "remat": DOTS}),
        ({"stage": 4, "data": 2}, {"microbatches": 8, "rounds": 2, "replica_axes": "data"}),
        ({"stage": 2, "fsdp": 2, "tensor": 2}, {"microbatches": 4, "rounds": 4, "remat": True}),
        (
            {"stage": 2, "data": 2, "fsdp": 2},
            {"microbatches": 3, "batch_axes": BOTH, "replica_axes": "data"},
        ),
    ],
    ids=str,
)
def test_the_loss_and_the_gradients_are_the_plain_models(axes, options):
    mesh = mesh_of(**axes)
    step = with_gradients(lambda params, x: pipeline(mlp, params, x, mesh, **options))
    x = put(batch(), mesh, tuple(name for name in BOTH if name in axes))
    assert_close(step(on_stages(stack(), mesh, options.get("rounds", 1)), x), plain_gradients())


@pytest.mark.parametrize(
    ("options", "is_placed"),
    [
        ({"rounds": 2, "microbatches": 12}, True),
        ({"microbatches": 4, "replica_axes": "data"}, False),
    ],
    ids=str,
)
def test_the_axes_may_be_explicit(options, is_placed):
    mesh = mesh_of(AxisType.Explicit, stage=2, data=4)
    step = with_gradients(lambda *given: pipeline(mlp, *given, mesh, **options))
    placed = on_stages(stack(), mesh, 2), put(batch(), mesh, "data")
    with jax.set_mesh(mesh):
        found = step(*placed if is_placed else put((stack(), batch()), mesh))
    assert_close(found, plain_gradients())


def test_it_needs_no_jit_and_the_axis_may_have_any_name():
    found = pipeline(
        mlp, stack(), batch(), mesh_of(pp=2), "pp", microbatches=np.int8(4), rounds=np.int64(1)
    )
    assert_close(found, plain(mlp, stack(), batch()))


def test_bfloat16_stays_bfloat16():
    mesh = mesh_of(stage=2, data=2, tensor=2)
    params, x = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), (stack(2), batch()))
    options = {"microbatches": 4, "replica_axes": "data"}
    found = with_gradients(lambda *given: pipeline(mlp, *given, mesh, **options))(params, x)
    assert_close(found, with_gradients(functools.partial(plain, mlp))(params, x), 0.03)


def test_a_layer_may_close_over_weights_state_shardings_and_call_a_kernel():
    mesh = mesh_of(stage=2, data=2, tensor=2)
    spec = P("data", None, "tensor")
    kernel = jax.shard_map(jnp.tanh, mesh=mesh, in_specs=spec, out_specs=spec)

    def layer(weights, x, scale):
        hidden = jax.lax.with_sharding_constraint(
            x * scale @ weights["up"], NamedSharding(mesh, spec)
        )
        return x + kernel(hidden) @ weights["down"]

    def piped(params, x, scale):
        return pipeline(functools.partial(layer, scale=scale), params, x, mesh, microbatches=4)

    given = on_stages(stack(), mesh), put(batch(), mesh, "data"), put(normal(WIDTH), mesh)
    wanted = with_gradients(lambda params, x, scale: plain(layer, params, x, scale=scale))(*given)
    assert_close(with_gradients(piped)(*given), wanted)


def test_an_idle_stage_that_computes_nan_spoils_no_gradient():
    """Only the first layer can take the batch's negative numbers, and idle stages get those."""
    params = {"shift": np.array([50, 0, 0, 0], np.float32)}

    def forward(run, params, x, scale):
        return run(lambda weights, x: scale * jnp.sqrt(x + weights["shift"]), params, x)

    piped = functools.partial(pipeline, mesh=mesh_of(stage=4), microbatches=2)
    found, wanted = (
        with_gradients(functools.partial(forward, run))(params, batch(), 2.0)
        for run in (piped, plain)
    )
    assert_close(found, wanted)


def test_trees_of_activations_masks_and_segment_ids_reach_each_layer():
    mesh, random = mesh_of(stage=2, data=2), np.random.default_rng(3)
    extras = {
        "mask": random.random((ROWS, CONTEXT)) < 0.8,
        "segments": np.sort(random.integers(0, 3, (ROWS, CONTEXT))),
    }

    def layer(weights, carried, mask, segments, bias):
        x, keys, (seen, was_large) = carried["x"], carried["keys"], carried["notes"]
        keys, own = jax.vmap(jax.random.split, out_axes=1)(keys)
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 0.9, x.shape[1:]))(own)
        sees = (segments[:, :, None] == segments[:, None]) & mask[:, None]
        x = mlp(weights, x + 0.1 * sees @ (x * kept) + bias)
        return {"x": x, "keys": keys, "notes": (seen + kept.sum((1, 2)), was_large | (x > 9))}

    def results(run, params):
        def loss(params, bias):
            notes = np.zeros(ROWS, np.int32), np.zeros(batch().shape, bool)
            start = {
                "x": batch(),
                "keys": jax.random.split(jax.random.key(0), ROWS),
                "notes": notes,
            }
            end = run(params, start, extras | {"bias": bias})
            return jnp.square(end["x"]).mean(), (jax.random.key_data(end["keys"]), end["notes"])

        return jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(params, normal(ROWS, 1, 1))

    options = {"microbatches": 4, "rounds": 2, "replica_axes": "data"}
    (loss, exact), gradients = results(
        lambda params, x, extras: pipeline(layer, params, x, mesh, **options, extras=extras),
        on_stages(stack(), mesh, 2),
    )
    (wanted, exactly), slopes = results(lambda p, x, extras: plain(layer, p, x, **extras), stack())
    assert_close((loss, gradients), (wanted, slopes))
    jax.tree.map(np.testing.assert_array_equal, exact, exactly)


@pytest.mark.parametrize(("stages", "rounds", "replicas"), [(4, 1, 1), (2, 2, 2)])
def test_each_layer_and_microbatch_has_the_key_that_the_manual_gives(stages, rounds, replicas):
    mesh, key, layers, rows = mesh_of(stage=stages, data=replicas), jax.random.key(7), 8, 16

    def note(weights, x, key):
        return x + weights["own"] * jax.random.uniform(key)

    params = on_stages({"own": np.eye(layers, dtype="f4")}, mesh, rounds)
    options = {"microbatches": 4, "rounds": rounds, "replica_axes": "data", "key": key}
    drawn = pipeline(note, params, np.zeros((rows, layers), "f4"), mesh, **options)

    def draw(layer, part):
        return jax.random.uniform(jax.random.fold_in(jax.random.fold_in(key, layer), part))

    parts = np.arange(rows) % 4 + 4 * (np.arange(rows) // (rows // replicas))
    wanted = jnp.vectorize(draw)(np.arange(layers), parts[:, None])
    np.testing.assert_array_equal(drawn, wanted)
    assert len(np.unique(drawn)) == layers * 4 * replicas
