"""A small stack of layers, on meshes of this process's eight devices."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from spmd.jax import make_mesh

ROWS, CONTEXT, WIDTH, HIDDEN = 48, 5, 14, 36


def mesh_of(axis_type=None, **axes):
    devices = jax.devices()[: math.prod(axes.values())]
    return make_mesh(axes, devices=devices, axis_types=axis_type and [axis_type] * len(axes))


def normal(*shape, seed=0, scale=1):
    return np.random.default_rng(seed).normal(0, scale, shape).astype(np.float32)


def stack(layers=8):
    return {
        "up": normal(layers, WIDTH, HIDDEN, seed=1, scale=0.2),
        "down": normal(layers, HIDDEN, WIDTH, seed=2, scale=0.2),
    }


def batch():
    return normal(ROWS, CONTEXT, WIDTH)


def mlp(weights, x):
    return x + jnp.tanh(x @ weights["up"]) @ weights["down"]


def plain(layer, params, x, **extras):
    return jax.lax.scan(lambda x, weights: (layer(weights, x, **extras), None), x, params)[0]


def put(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def on_stages(params, mesh, rounds=1):
    """With FSDP and tensor parallelism too, if the mesh has their axes."""
    fsdp, tensor = (name if name in mesh.axis_names else None for name in ("fsdp", "tensor"))
    specs = {"up": (fsdp, tensor), "down": (tensor, fsdp)}
    leading = (None, "stage") if rounds > 1 else ("stage",)
    return {
        name: put(w.reshape(rounds, -1, *w.shape[1:]) if rounds > 1 else w, mesh, *leading, *spec)
        for name, w in params.items()
        for spec in [specs.get(name, ())]
    }


def with_gradients(forward):
    """A loss that tells the rows apart, and its gradient for every argument."""

    def loss(arguments):
        y = forward(*arguments)
        return (y * y * np.linspace(0.5, 1.5, len(y), dtype="f4").reshape(-1, 1, 1)).mean()

    return jax.jit(lambda *arguments: jax.value_and_grad(loss)(arguments))


def assert_close(got, wanted, tolerance=2e-5):
    """Relative to each array's largest number. Rounds only reshape the weights."""
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert ours.dtype == theirs.dtype
        ours, theirs = (np.asarray(leaf, np.float64).ravel() for leaf in (ours, theirs))
        assert np.abs(ours - theirs).max() < tolerance * np.abs(theirs).max()
