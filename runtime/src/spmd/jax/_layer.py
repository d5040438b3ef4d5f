"""A script's layer, traced once, checked, and put in the form that a pipeline's stages call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from spmd.jax._staged import partition

# Of its weights, its number, the microbatch's number, x, the extras, and the arrays it closed over.
Layer = Callable[..., Any]

# Flax's classes for what a layer changes as it runs, by name, since Flax may not be installed.
_STATE = {
    "RngKey": "a random stream, which would give every microbatch and step the same draws; make "
    "the layer without rngs of its own, and call it with pipeline's `key`",
    "BatchStat": "a statistic of the batch, which a pipeline cannot update; use a normalization "
    "that treats each row by itself, such as LayerNorm",
}


def require_stateless(params: Any) -> None:
    for path, node in jax.tree.leaves_with_path(params, lambda node: type(node).__name__ in _STATE):
        if fault := _STATE.get(type(node).__name__):
            raise ValueError(f"params{keystr(path)} is {fault}")


@contextlib.contextmanager
def naming_unstacked(params: Any) -> Iterator[None]:
    """Adds the likely fix to an error, if params seems to have an entry for each layer.

    That is no ground to refuse it: a stack's own entries, such as q, k and v, may be alike too.
    """
    try:
        yield
    except Exception as error:
        is_keyed = isinstance(params, Mapping)
        entries = list(params.values()) if is_keyed else params
        if isinstance(entries, (list, tuple)) and _are_alike(entries):
            error.add_note(
                f"The {len(entries)} entries of params have the same shapes. If each is one layer, "
                "stack them in the layers' order: jax.tree.map(lambda *w: jnp.stack(w), "
                f"*params{'.values()' * is_keyed})"
            )
        raise


def _are_alike(trees: Sequence[Any]) -> bool:
    shapes = [jax.tree.map(np.shape, tree) for tree in trees]
    return len(shapes) > 1 and all(shape == shapes[0] for shape in shapes)


def opened(
    layer: Callable[..., Any], weights: Any, x: Any, extras: Any, key: Any
) -> tuple[Layer, list[Any]]:
    """The layer, and the arrays that it closes over.

    As arguments, those arrays have their gradients summed over the stages once, and not in every
    layer of every tick.
    """

    def numbered(weights: Any, number: Any, microbatch: Any, x: Any, extras: Any) -> Any:
        if key is not None:
            own = jax.random.fold_in(jax.random.fold_in(key, number), microbatch)
            extras = {**extras, "key": own}
        return _checked_call(layer, weights, x, extras)

    index = np.int32(0)
    return jax.closure_convert(numbered, weights, index, index, x, extras)


def one_of(tree: Any, leading: int) -> Any:
    """The arrays' types without this many of their first dimensions."""

    def without(leaf: jax.Array) -> jax.ShapeDtypeStruct:
        sharding = jax.typeof(leaf).sharding
        rest = sharding.update(spec=partition(sharding.spec[leading:]))
        return jax.ShapeDtypeStruct(leaf.shape[leading:], leaf.dtype, sharding=rest)  # type: ignore[no-untyped-call]

    return jax.tree.map(without, tree)


def _checked_call(layer: Callable[..., Any], weights: Any, x: Any, extras: Any) -> Any:
    taken = _described(x)
    y = layer(weights, x, **extras)
    if jax.tree.flatten(_described(y)) != jax.tree.flatten(taken):
        raise ValueError(
            f"the layer takes {taken} and returns {_described(y)}; the next layer gets what it "
            "returns, so the two must have the same structure, shapes and dtypes"
        )
    return y


def _described(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{jax.typeof(leaf).dtype}{list(np.shape(leaf))}", tree)
