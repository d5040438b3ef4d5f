"""Flax NNX layers, as docs/pipeline.md shows them. It needs eight devices."""

import jax
import numpy as np
import pytest
from flax import nnx

from spmd.jax import pipeline
from tests import pages
from tests.runtime.pipeline.models import assert_close, mesh_of, normal, plain


@pytest.fixture
def page():
    """What the page's code defines, with its mesh in force."""
    (code,) = [block for block in pages.blocks("pipeline.md", "python") if "nnx.Module" in block]
    names = {
        "jax": jax,
        "nnx": nnx,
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


@pytest.mark.parametrize("is_split", [False, True])
def test_a_layer_that_keeps_its_own_random_stream_is_refused(is_split):
    make = nnx.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))
    blocks = make(jax.random.split(jax.random.key(0), 4))
    graph, state = nnx.split(blocks)

    def layer(own, x):
        return (nnx.merge(graph, own) if is_split else own)(x)

    with pytest.raises(ValueError, match=r"changes params.*count.*from pipeline's `key`"):
        pipeline(
            layer, state if is_split else blocks, normal(8, 4), mesh_of(stage=2), microbatches=2
        )
