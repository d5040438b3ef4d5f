"""One host of the pipeline benchmark. Its arguments are the measure, and the model as JSON."""

import json
import os
import sys
import time
from pathlib import Path

# Before JAX sizes its threads. A host with a core to itself cannot use what an idle one leaves.
_CORES = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, [_CORES[int(os.environ["SPMD_PROCESS_ID"]) % len(_CORES)]])

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax.experimental import multihost_utils  # noqa: E402
from jax.sharding import NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402

from spmd.jax import init, make_mesh, pipeline  # noqa: E402
from tests.runtime.launcher import report  # noqa: E402
from tests.runtime.traffic import crossings  # noqa: E402

HEAD = 64


def block(weights, x):
    """A transformer's layer."""

    def normalized(x):
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)

    q, k, v = (
        part.reshape(*x.shape[:2], -1, HEAD)
        for part in jnp.split(normalized(x) @ weights["qkv"], 3, axis=-1)
    )
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights["mix"]
    return x + jax.nn.gelu(normalized(x) @ weights["up"]) @ weights["down"]


def scanned(weights, x, layer=block):
    return jax.lax.scan(lambda x, one: (layer(one, x), None), x, weights)[0]


# It keeps for the backward pass what `pipeline` keeps.
sparing = jax.checkpoint(scanned, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)


class Model:
    def __init__(self, stages, microbatches, layers, width, rows, context, rounds=1, data=1):
        self.mesh = make_mesh({"stage": stages, "data": data})
        self.stages, self.microbatches, self.rounds = stages, microbatches, rounds
        self.layers, self.width = layers, width
        self.batch = (rows * microbatches * data, context, width)

    def normal(self, shape, spec, scale=1):
        def draw():
            return scale * jax.random.normal(jax.random.key(0), shape)

        return jax.jit(draw, out_shardings=NamedSharding(self.mesh, spec))()

    def step(self, forward, spec=P("stage"), leading=None, rows=P("data")):  # noqa: B008
        """The gradients of the weights and of the input, as a model with an embedding needs."""
        shapes = {"qkv": (1, 3), "mix": (1, 1), "up": (1, 4), "down": (4, 1)}
        weights = {
            name: self.normal(
                (*(leading or [self.layers]), i * self.width, o * self.width), spec, 0.02
            )
            for name, (i, o) in shapes.items()
        }
        arguments = weights, self.normal(self.batch, rows)
        shardings = jax.tree.map(lambda array: array.sharding, arguments)
        gradients = jax.value_and_grad(lambda *given: jnp.square(forward(*given)).mean(), (0, 1))
        return jax.jit(gradients, out_shardings=(None, shardings)), arguments

    def ours(self, remat=False, axes="replica_axes"):
        sizes = {"microbatches": self.microbatches, "rounds": self.rounds, axes: "data"}

        def forward(weights, x):
            return pipeline(block, weights, x, self.mesh, **sizes, remat=remat)

        if self.rounds == 1:
            return self.step(forward)
        return self.step(forward, P(None, "stage"), (self.rounds, self.layers // self.rounds))

    def by_hand(self, layers):
        """GPipe as it is usually written, with every axis manual."""
        last = self.stages - 1

        def on_a_stage(weights, x):
            stage = jax.lax.axis_index("stage")
            parts = x.reshape(self.microbatches, -1, *x.shape[1:])

            def tick(received, fresh):
                y = layers(weights, jnp.where(stage == 0, fresh, received))
                return jax.lax.ppermute(y, "stage", [(s, s + 1) for s in range(last)]), y

            nothing = jnp.zeros_like(parts[0])
            _, ys = jax.lax.scan(tick, nothing, jnp.pad(parts, [(0, last), *[(0, 0)] * 3]))
            return jax.lax.psum(jnp.where(stage == last, ys[last:], 0), "stage").reshape(x.shape)

        return self.step(self.manual(on_a_stage, P("data")))

    def with_no_bubble(self):
        """Each stage puts all the microbatches through its layers, and waits for no other."""

        def on_a_stage(weights, x):
            parts = x.reshape(self.microbatches, -1, *x.shape[1:])
            return jax.lax.map(lambda part: sparing(weights, part), parts)

        return self.step(self.manual(on_a_stage, P(("stage", "data"))))

    def manual(self, on_a_stage, out_specs):
        def varying(weights, x):
            # Cast here, so that each gradient is summed once, after the loop.
            weights = jax.lax.pcast(weights, "data", to="varying")
            return on_a_stage(weights, jax.lax.pcast(x, "stage", to="varying"))

        specs = P("stage"), P("data")
        return jax.shard_map(varying, mesh=self.mesh, in_specs=specs, out_specs=out_specs)

    def fsdp(self):
        """The same axis splits the rows and every weight. A layer's are gathered when it runs."""

        def gathering(weights, x):
            return block(jax.lax.all_gather(weights, "stage", tiled=True), x)

        forward = jax.shard_map(
            lambda weights, x: scanned(weights, x, gathering),
            mesh=self.mesh,
            in_specs=(P(None, "stage"), P("stage")),
            out_specs=P("stage"),
        )
        return self.step(forward, P(None, "stage"), rows=P("stage"))


def seconds(function, arguments):
    multihost_utils.sync_global_devices("start")
    began = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - began


def in_turns(steps, repeats=9):
    """The first turn compiles."""
    turns = [{name: seconds(*step) for name, step in steps.items()} for _ in range(repeats + 1)]
    return {name: [turn[name] for turn in turns[1:]] for name in steps}


def same_loss(steps):
    first, second = (float(function(*arguments)[0]) for function, arguments in steps.values())
    assert abs(first - second) < 1e-4 * first, (first, second)
    return steps


def sent_on_loopback():
    multihost_utils.sync_global_devices("count")
    line = next(one for one in Path("/proc/net/dev").read_text().splitlines() if "lo:" in one)
    return int(line.partition(":")[2].split()[8])


def traffic(model, function, arguments):
    compiled = function.lower(*arguments).compile()
    jax.block_until_ready(compiled(*arguments))
    before = sent_on_loopback()
    jax.block_until_ready(compiled(*arguments))
    counted = sum(one.bytes for one in crossings(compiled, model.mesh, "stage"))
    return counted, sent_on_loopback() - before


def compiling(function, arguments):
    jax.clear_caches()
    began = time.perf_counter()
    compiled = function.lower(*arguments).compile()
    return time.perf_counter() - began, compiled.memory_analysis().temp_size_in_bytes


def main(measure, setting):
    init()
    model = Model(**json.loads(setting))
    if measure == "step":
        steps = same_loss({"ours": model.ours(), "baseline": model.by_hand(sparing)})
        steps["keeping all"] = model.by_hand(scanned)
        if model.mesh.shape["data"] > 1:
            steps["unreplicated"] = model.ours(axes="batch_axes")
        report(**in_turns(steps))
    elif measure == "bubble":
        report(**in_turns({"ours": model.ours(), "baseline": model.with_no_bubble()}))
    elif measure == "bytes":
        steps = same_loss({"ours": model.ours(), "baseline": model.fsdp()})
        report(**{name: traffic(model, *step) for name, step in steps.items()})
    else:
        steps = {"ours": model.ours(), "remat": model.ours(remat=True)}
        report(**{name: [compiling(*step) for _ in range(3)] for name, step in steps.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
