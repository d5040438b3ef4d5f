"""Compile collectives over meshes, in a process of its own: libtpu aborts on a layout it refuses.

Each argument is ACCELERATOR/SLICES/SHAPE, such as v5e-16/1/8x2.
"""

import itertools
import sys

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.layout import axes_of
from spmd.jax import compile_only_devices, make_mesh
from tests.runtime.launcher import report


def compile_collectives(mesh):
    names = mesh.axis_names
    groups = [g for count in range(len(names)) for g in itertools.combinations(names, count + 1)]

    def collectives(x):
        for axes in groups:
            x = jax.lax.psum(x, axes) * x
        for name, size in mesh.shape.items():
            gathered = jnp.sin(jax.lax.all_gather(x, name, tiled=True))
            gathered = jax.lax.all_to_all(gathered, name, 0, 0, tiled=True)
            x = jax.lax.psum_scatter(gathered, name, tiled=True)
            x = jax.lax.ppermute(x, name, [(i, (i + 1) % size) for i in range(size)])
        return x

    step = jax.shard_map(collectives, mesh=mesh, in_specs=P(names), out_specs=P(names))
    sharding = NamedSharding(mesh, P(names))
    x = jax.ShapeDtypeStruct((8 * mesh.size, 128), jnp.float32, sharding=sharding)
    return jax.jit(step).lower(x).compile().as_text()


if __name__ == "__main__":
    for case in sys.argv[1:]:
        print("compiling", case, flush=True)
        accelerator, slices, shape = case.split("/")
        devices = compile_only_devices(accelerator, slices=int(slices))
        mesh = make_mesh(axes_of(map(int, shape.split("x"))), devices=devices)
        report(**{case: "all-reduce" in compile_collectives(mesh)})
