"""Learn whether a train step fits a TPU slice, on a Linux machine that has no TPU.

    python examples/memory/plan.py v5p-128
    python examples/memory/plan.py v5e-16 --tensor 2

It compiles one step of Adam for a stack of MLP blocks with the TPU's own compiler. No array is ever
made, so the model may be far larger than this machine's memory. It exits with 1 if it does not fit.
That compiler is in libtpu, so first run `pip install 'jax[tpu]'`.
"""

import argparse
import sys

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from spmd.jax import compile_only_devices, make_mesh

GIB = 2**30


def loss_of(weights, x, mesh):
    @jax.checkpoint
    def block(x, layer):
        up, down = (weight.astype(x.dtype) for weight in layer)
        x += jax.nn.gelu(x @ up) @ down
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("fsdp"))), None

    return jnp.mean(jax.lax.scan(block, x, weights)[0].astype(jnp.float32) ** 2)


def train_step(state, batch, mesh):
    weights, mean, square = state
    gradients = jax.grad(loss_of)(weights, batch, mesh)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradients)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, square, gradients)
    weights = jax.tree.map(lambda w, m, s: w - 1e-4 * m / (s**0.5 + 1e-8), weights, mean, square)
    return weights, mean, square


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("accelerator", nargs="?", default="v5p-128")
    parser.add_argument("--tensor", type=int, default=4, help="devices that split each matrix")
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--width", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=2**18, help="in the global batch")
    args = parser.parse_args()

    try:
        devices = compile_only_devices(args.accelerator)
        mesh = make_mesh({"fsdp": -1, "tensor": args.tensor}, devices=devices)
    except (ValueError, ModuleNotFoundError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    def array(shape, spec, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    up = array((args.layers, args.width, 4 * args.width), P(None, "fsdp", "tensor"))
    down = array((args.layers, 4 * args.width, args.width), P(None, "tensor", "fsdp"))
    state, batch = ((up, down),) * 3, array((args.tokens, args.width), P("fsdp"), jnp.bfloat16)
    print(f"{(up.size + down.size) / 1e9:.1f} billion weights on {args.accelerator}", flush=True)

    shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
    step = jax.jit(train_step, static_argnums=2, donate_argnums=0, out_shardings=shardings)
    try:
        compiled = step.lower(state, batch, mesh).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        sys.exit(f"It does not fit. {str(error).splitlines()[0]}")
    peak = compiled.memory_analysis().peak_memory_in_bytes
    limit = devices[0].device_memory_bytes_limit
    print(f"It fits: a peak of {peak / GIB:.1f} GiB on each device, of {limit / GIB:.1f} GiB")


if __name__ == "__main__":
    main()
