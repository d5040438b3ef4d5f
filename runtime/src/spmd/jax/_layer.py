"""A script's layer, traced once, checked, and put in the form that a pipeline's stages call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import GetAttrKey, keystr

# Of its weights, its number, the microbatch's number, x, the extras, and the arrays it closed over.
Layer = Callable[..., Any]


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


def partition(dimensions: Iterable[Any]) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in dimensions))  # type: ignore[no-untyped-call]


def one_of(tree: Any, leading: int) -> Any:
    """The arrays' types without this many of their first dimensions."""

    def without(leaf: jax.Array) -> jax.ShapeDtypeStruct:
        sharding = jax.typeof(leaf).sharding
        rest = sharding.update(spec=partition(sharding.spec[leading:]))
        return jax.ShapeDtypeStruct(leaf.shape[leading:], leaf.dtype, sharding=rest)  # type: ignore[no-untyped-call]

    return jax.tree.map(without, tree)


def _checked_call(layer: Callable[..., Any], weights: Any, x: Any, extras: Any) -> Any:
    before, taken = dict(jax.tree.leaves_with_path(weights)), _described(x)
    y = layer(weights, x, **extras)
    # An NNX variable is changed through an attribute. The change would be lost, and dropout would
    # draw the same mask in every microbatch and step.
    for path, leaf in jax.tree.leaves_with_path(weights):
        if path and isinstance(path[-1], GetAttrKey) and before.get(path) is not leaf:
            raise ValueError(
                f"the layer changes params{keystr(path)}, which a pipeline cannot keep; give it "
                "no state but its weights, and draw random numbers from pipeline's `key`"
            )
    if jax.tree.flatten(_described(y)) != jax.tree.flatten(taken):
        raise ValueError(
            f"the layer takes {taken} and returns {_described(y)}; the next layer gets what it "
            "returns, so the two must have the same structure, shapes and dtypes"
        )
    return y


def _described(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{jax.typeof(leaf).dtype}{list(np.shape(leaf))}", tree)
