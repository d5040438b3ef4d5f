"""Flax NNX layers, as docs/pipeline.md shows them. It needs eight devices."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from spmd.jax import pipeline
from tests import pages
from tests.runtime.pipeline.models import assert_close, mesh_of, normal, plain
from tests.runtime.traffic import crossings


@pytest.fixture
def page():
    """What the page's code defines, with its mesh in force."""
    (code,) = [block for block in pages.blocks("pipeline.md", "python") if "nnx.Module" in block]
    names = {
        "jax": jax,
        "nnx": nnx,
        "optax": optax,
        "P": P,
        "NamedSharding": NamedSharding,
        "pipeline": pipeline,
        "mesh": mesh_of(stage=2, data=2, model=2),
    }
    with jax.set_mesh(names["mesh"]):
        exec(code, names)
        yield names


def test_the_pages_layers_are_made_on_their_stages_and_have_the_plain_gradients(page):
    blocks, x, key = page["blocks"], normal(16, 64), jax.random.key(1)
    assert blocks.linear.kernel[...].addressable_shards[0].data.shape == (4, 64, 32)

    def unpiped(blocks, x, key):
        def layer(numbered, x, part):
            block, number = numbered
            return block(x, jax.random.fold_in(jax.random.fold_in(key, number), part))

        def microbatch(x, part):
            return plain(layer, (blocks, np.arange(8)), x, part=part)

        return jax.vmap(microbatch, (1, 0), 1)(x.reshape(4, 4, 64), np.arange(4)).reshape(x.shape)

    found, wanted = (
        nnx.jit(nnx.value_and_grad(lambda blocks, run=run: (run(blocks, x, key) ** 2).mean()))(
            blocks
        )
        for run in (page["forward"], unpiped)
    )
    assert_close(found, wanted)


def test_a_step_of_the_pages_optimizer_sends_only_activations_between_stages(page):
    graph, state = nnx.split((page["blocks"], page["optimizer"]))

    def step(state, x):
        blocks, optimizer = nnx.merge(graph, state)
        loss = nnx.grad(lambda blocks: (page["forward"](blocks, x, jax.random.key(0)) ** 2).mean())
        optimizer.update(blocks, loss(blocks))
        return nnx.state((blocks, optimizer))

    shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
    assert all(leaf.sharding.spec[0] == "stage" for leaf in jax.tree.leaves(state) if leaf.ndim)
    program = jax.jit(step, out_shardings=shardings).lower(state, normal(24, 64)).compile()
    crossing = crossings(program, page["mesh"], "stage")
    assert {shape[-2] for one in crossing for shape in one.shapes} == {24 // 4 // 2}


def test_a_layer_may_be_under_nnxs_own_transforms(page):
    layer = nnx.remat(lambda block, x: block.linear(x))
    found = pipeline(layer, page["blocks"], normal(8, 64), page["mesh"], microbatches=2)
    assert_close(found, plain(layer, page["blocks"], normal(8, 64)))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda rngs: nnx.Dropout(0.5, rngs=rngs), "rngs.*key.* is a random stream"),
        (lambda rngs: nnx.BatchNorm(4, rngs=rngs), "mean.* is a statistic of the batch"),
    ],
)
def test_a_layer_with_state_of_its_own_is_refused(make, words):
    blocks = nnx.vmap(make)(nnx.Rngs(0).split(4))
    for params in (blocks, nnx.state(blocks)):
        with pytest.raises(ValueError, match=words):
            pipeline(lambda own, x: own(x), params, normal(8, 4), mesh_of(stage=2), microbatches=2)
