"""Train a small transformer to write Python's reference manual, one byte at a time.

    spmdjob run examples/lm/job.yaml --local    # four hosts
    python examples/lm/train.py                 # one device, with the same losses

The rows of a batch are split over the mesh's `data` axis. Attention heads and the hidden units of
each MLP are split over `model`.
"""

import argparse
import itertools
import os
import time
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from spmd.jax import Loader, init, make_mesh

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 128, 32, 64, 4, 2
BATCH_SIZE, LEARNING_RATE, WARM_UP = 32, 6e-3, 10
PROMPT = "The value of an expression is the "


def encode(text):
    return np.frombuffer(text.encode("ascii", "ignore"), np.uint8)


def load_text():
    """Windows of CONTEXT + 1 bytes: each byte is the target for those before it."""
    words = " ".join(topics[name] for name in sorted(topics)).split()
    text = encode(" ".join(word for word in words if any(map(str.isalnum, word))))
    return np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)


def initial_weights(mesh):
    random = np.random.default_rng(0)

    def weight(shape, spec, scale=WIDTH**-0.5):
        values = random.normal(0, scale, shape).astype(np.float32)
        return jax.make_array_from_callback(shape, NamedSharding(mesh, spec), values.__getitem__)

    def layer():
        return {
            "qkv": weight((WIDTH, 3, HEADS, WIDTH // HEADS), P(None, None, "model")),
            "mix": weight((HEADS, WIDTH // HEADS, WIDTH), P("model"), 0.02),
            "up": weight((WIDTH, 4 * WIDTH), P(None, "model")),
            "down": weight((4 * WIDTH, WIDTH), P("model"), 0.02),
        }

    return {
        "bytes": weight((VOCABULARY, WIDTH), P()),
        "positions": weight((CONTEXT, WIDTH), P()),
        "layers": [layer() for _ in range(LAYERS)],
        "out": weight((WIDTH, VOCABULARY), P(), 0.02),
    }


def normalize(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def apply_layer(layer, x):
    q, k, v = jnp.einsum("btw,wchd->cbthd", normalize(x), layer["qkv"])
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x += jnp.einsum("bthd,hdw->btw", attended, layer["mix"])
    return x + jax.nn.gelu(normalize(x) @ layer["up"]) @ layer["down"]


def predict(weights, tokens):
    x = weights["bytes"][tokens] + weights["positions"]
    for layer in weights["layers"]:
        x = apply_layer(layer, x)
    return jax.nn.log_softmax(normalize(x) @ weights["out"])


def loss_of(weights, windows):
    log_probabilities = predict(weights, windows[:, :-1])
    return -jnp.take_along_axis(log_probabilities, windows[:, 1:, None], axis=-1).mean()


def adam(state, gradients, step, rate):
    weights, mean, square = state
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradients)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, square, gradients)
    rate *= jnp.sqrt(1 - 0.99 ** (step + 1)) / (1 - 0.9 ** (step + 1))
    weights = jax.tree.map(lambda w, m, s: w - rate * m / (s**0.5 + 1e-6), weights, mean, square)
    return weights, mean, square


def train_step(state, windows, step, rate):
    loss, gradients = jax.value_and_grad(loss_of)(state[0], windows)
    return adam(state, gradients, step, rate), loss


def write(weights, length=120, temperature=0.6):
    """Continue the prompt."""
    random, text = np.random.default_rng(0), list(encode(PROMPT))
    next_byte = jax.jit(lambda weights, tokens: predict(weights, tokens[None])[0, -1])
    for _ in range(length):
        scores = np.asarray(next_byte(weights, np.array(text[-CONTEXT:], np.uint8)))
        text.append(np.argmax(scores[32:127] / temperature + random.gumbel(size=95)) + 32)
    return bytes(text).decode()


def say(line):
    if jax.process_index() == 0:
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps

    init()
    mesh = make_mesh(None if "SPMD_MESH" in os.environ else {"data": -1, "model": 1})
    windows, weights = load_text(), initial_weights(mesh)
    state = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)))
    shardings = jax.tree.map(lambda array: array.sharding, state)
    update = jax.jit(train_step, out_shardings=(shardings, None), donate_argnums=0)

    size = sum(array.size for array in jax.tree.leaves(weights))
    axes = " x ".join(f"{name}={count}" for name, count in mesh.shape.items())
    say(f"Training {size:,} weights on {len(windows):,} bytes of Python's manual")
    say(f"Hosts: {jax.process_count()}, devices: {mesh.size}, mesh: {axes}")

    began = time.monotonic()
    loader = Loader(windows, mesh, BATCH_SIZE, shuffle=True, epochs=None, remainder="drop")
    for step, batch, _ in itertools.islice(loader, steps):
        rate = LEARNING_RATE * min((step + 1) / WARM_UP, 1) * (1 - step / steps)
        state, loss = update(state, batch, step, rate)
        loss = float(loss)
        if step % max(steps // 20, 1) == 0 or step == steps - 1:
            bar = "#" * (20 * (step + 1) // steps)
            say(f"[{bar:.<20}] step {step:<4} loss {loss:.4f}  {time.monotonic() - began:5.1f} s")

    # Gathering is a collective, so every host takes part, although only one goes on to write.
    whole = jax.jit(lambda weights: weights, out_shardings=NamedSharding(mesh, P()))(state[0])
    whole = jax.device_get(whole)
    if jax.process_index() == 0:
        say(f"The model writes: {write(whole)}")


if __name__ == "__main__":
    main()
