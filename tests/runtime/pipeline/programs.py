"""What a pipeline's compiled program holds and sends. It needs eight devices."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from spmd.jax import pipeline
from tests.runtime.pipeline.models import (
    CONTEXT,
    HIDDEN,
    ROWS,
    WIDTH,
    batch,
    mesh_of,
    mlp,
    on_stages,
    plain,
    put,
    stack,
    with_gradients,
)
from tests.runtime.traffic import crossings


def compiled(mesh, layers=8, **options):
    step = with_gradients(lambda *given: pipeline(mlp, *given, mesh, **options))
    params = on_stages(stack(layers), mesh, options.get("rounds", 1))
    rows = options.get("batch_axes", options.get("replica_axes"))
    return step.lower(params, put(batch(), mesh, rows)).compile()


def holds_weights(crossing):
    return any({HIDDEN, HIDDEN // 2} & set(shape) for shape in crossing.shapes)


@pytest.mark.parametrize("rounds", [1, 2])
def test_a_stage_holds_only_its_weights_and_only_activations_leave_it(rounds):
    mesh = mesh_of(stage=2, fsdp=2, tensor=2)
    program = compiled(mesh, microbatches=4, rounds=rounds, batch_axes="fsdp")
    weights, activations = sum(w.nbytes for w in stack().values()), batch().nbytes
    assert program.memory_analysis().argument_size_in_bytes == weights / 8 + activations / 2
    gradients = program.output_shardings[1][0]
    assert jax.tree.map(lambda sharding: sharding.spec.index("stage"), gradients) == {
        "up": rounds - 1,
        "down": rounds - 1,
    }

    crossing = crossings(program, mesh, "stage")
    assert {shape[-3:-1] for one in crossing for shape in one.shapes} == {(ROWS // 8, CONTEXT)}
    assert not any(map(holds_weights, crossing))
    # Forward and back: a microbatch over each link in each tick, and one sum of the whole batch.
    ticks, links = (5, 1) if rounds == 1 else (9, 2)
    least = 2 * (ticks * links * activations / 4 + 2 * activations)
    assert least <= sum(one.bytes for one in crossing) <= least * mesh.shape["tensor"]


def test_explicit_axes_gather_neither_the_rows_nor_more_than_a_layers_weights():
    mesh = mesh_of(AxisType.Explicit, stage=2, fsdp=2)

    def layer(weights, x):
        return mlp(jax.sharding.reshard(weights, jax.P()), x)

    step = with_gradients(lambda *given: pipeline(layer, *given, mesh, microbatches=4))
    with jax.set_mesh(mesh):
        program = step.lower(on_stages(stack(), mesh), put(batch(), mesh, "fsdp")).compile()
    within, across = (
        {shape for one in crossings(program, mesh, axis) for shape in one.shapes}
        for axis in ("fsdp", "stage")
    )
    assert max(map(np.prod, within)) == WIDTH * HIDDEN
    assert {shape[-3:] for shape in across} == {(ROWS // 8, CONTEXT, WIDTH)}


def test_the_same_reading_finds_the_weights_that_fsdp_sends():
    mesh = mesh_of(fsdp=2)
    step = with_gradients(lambda params, x: plain(mlp, params, x))
    program = step.lower(put(stack(), mesh, None, "fsdp"), put(batch(), mesh, "fsdp")).compile()
    assert any(map(holds_weights, crossings(program, mesh, "fsdp")))


def test_replicas_sum_their_gradients_once():
    mesh = mesh_of(stage=2, data=2)
    crossing = crossings(compiled(mesh, microbatches=6, replica_axes="data"), mesh, "data")
    weights = sum(w.nbytes for w in stack().values())
    assert sum(one.bytes for one in crossing) == pytest.approx(2 * weights, abs=64)


def test_the_program_does_not_grow_with_the_layers_or_the_microbatches():
    mesh = mesh_of(stage=2)

    def length(layers, microbatches):
        step = with_gradients(lambda *given: pipeline(mlp, *given, mesh, microbatches=microbatches))
        return len(step.lower(stack(layers), batch()).as_text().splitlines())

    assert length(8, 4) == length(80, 4) == length(8, 24)


@pytest.mark.parametrize("rounds", [1, 2])
@pytest.mark.parametrize("remat", [False, True])
def test_remat_keeps_no_inner_activations_and_nothing_keeps_weights_for_each_tick(remat, rounds):
    mesh = mesh_of(stage=2)
    params = on_stages(stack(), mesh, rounds)

    def backward(params, x):
        options = {"microbatches": 6, "rounds": rounds, "remat": remat}
        return jax.vjp(lambda params: pipeline(mlp, params, x, mesh, **options), params)[1]

    kept = jax.tree.leaves(jax.eval_shape(backward, params, batch()))
    inner = [leaf for leaf in kept if leaf.shape[-2:] == (CONTEXT, HIDDEN)]
    weights = [leaf.size for leaf in kept if set(leaf.shape[-2:]) == {WIDTH, HIDDEN}]
    assert bool(inner) != remat
    assert np.sum(weights) == sum(w.size for w in params.values())
