"""A stack of layers as a pipeline: what a script may pass, and how its batch is cut."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import GetAttrKey, keystr

from spmd.jax._stages import Remat, Stages
from spmd.layout.stages import Timetable

X = TypeVar("X")


def pipeline(
    layer: Callable[..., X],
    params: Any,
    x: X,
    mesh: Mesh,
    axis: str = "stage",
    *,
    microbatches: int,
    rounds: int = 1,
    remat: Remat = False,
    batch_axes: str | Sequence[str] | None = None,
    extras: Mapping[str, Any] | None = None,
    key: jax.Array | None = None,
) -> X:
    """`x = layer(params[i], x)` for each layer i in turn, with the layers spread over `axis`.

    The layer must treat each row by itself. The result is on every stage.

    Args:
      params: a tree of arrays whose first dimension counts the layers, sharded over `axis`.
      x: a tree of arrays whose first dimension counts the rows. The layer returns one like it.
      microbatches: the parts that the batch is cut into. Row r is in part `r % microbatches`.
      rounds: above 1, the schedule is circular. Each array of `params` then has two leading
        dimensions, `(rounds, layers // rounds)`, and it is the second that `axis` shards.
      remat: True keeps only each stage's inputs for the backward pass, which computes the rest
        again. One of `jax.checkpoint_policies` keeps what it says too.
      batch_axes: the mesh axes that split the rows. By default the compiler chooses.
      extras: arrays with a row for each of x's, such as masks, which no layer changes. The layer
        gets its microbatch's rows of each as a keyword argument.
      key: a random key. The layer gets one for that layer and microbatch, as the argument `key`.
    """
    if axis not in mesh.axis_names:
        raise ValueError(
            f"the mesh has no axis {axis!r} to put stages on; add one, or set axis to one of "
            f"{', '.join(mesh.axis_names)}"
        )
    table, extras = Timetable(mesh.shape[axis], microbatches, rounds), _extras(extras, key)
    rows = _shared_size(0, "rows", x=x, extras=extras)
    over = _batch_axes(batch_axes, mesh, axis, x)
    table.check_batch(rows, math.prod(mesh.shape[name] for name in over))
    table.check_layers(_count_layers(params, rounds, axis))
    stages = Stages(mesh, axis, table, remat)

    def pinned(parts: jax.Array) -> Any:
        if not over or not set(over) <= set(mesh.auto_axes):
            return parts
        spec = PartitionSpec(None, over, *[PartitionSpec.UNCONSTRAINED] * (parts.ndim - 2))  # type: ignore[no-untyped-call]
        return jax.lax.with_sharding_constraint(parts, NamedSharding(mesh, spec))  # type: ignore[no-untyped-call]

    # Every microbatch takes rows from every data shard, so no row moves to another device.
    def cut(batch: jax.Array) -> Any:
        parts = batch.reshape(rows // microbatches, microbatches, *batch.shape[1:])
        return pinned(parts.swapaxes(0, 1))

    def join(parts: jax.Array) -> Any:
        return pinned(parts).swapaxes(0, 1).reshape(rows, *parts.shape[2:])

    @jax.jit
    def run(params: Any, x: X, extras: dict[str, Any], key: jax.Array | None) -> Any:
        inputs, extras = jax.tree.map(cut, (x, extras))
        return jax.tree.map(join, stages.run(_checked(layer), params, inputs, extras, key))

    result: X = run(params, x, extras, key)
    return result


def _extras(extras: Mapping[str, Any] | None, key: jax.Array | None) -> dict[str, Any]:
    if extras is not None and not isinstance(extras, Mapping):
        raise TypeError(
            f"extras is a {type(extras).__name__}; use a dict from the names of the layer's "
            "arguments to arrays, as in extras={'mask': mask}"
        )
    if key is not None and "key" in (extras or {}):
        raise ValueError("the layer would get `key` twice; give that entry of extras another name")
    return dict(extras or {})


def _shapes(**trees: Any) -> dict[str, tuple[int, ...]]:
    return {
        name + keystr(path): np.shape(leaf)
        for name, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _shared_size(dimension: int, counts: str, **trees: Any) -> int:
    """The size that every array of these trees has in this dimension."""
    needed = next(iter(trees))
    if not jax.tree.leaves(trees[needed]):
        raise ValueError(f"{needed} holds no arrays, so it has no {counts}")
    shapes = _shapes(**trees)
    first = next(iter(shapes))
    for name, shape in shapes.items():
        if len(shape) <= dimension or shape[dimension] != shapes[first][dimension]:
            beside = f", and {first} has {shapes[first]}" * (name != first)
            raise ValueError(
                f"{name} has shape {shape}{beside}; dimension {dimension} of each must count the "
                f"{counts}. Let the layer close over a value that all {counts} share"
            )
    return shapes[first][dimension]


def _count_layers(params: Any, rounds: int, axis: str) -> int:
    leading = _shared_size(0, "layers" if rounds == 1 else "rounds", params=params)
    if rounds == 1:
        return leading
    if leading == rounds:
        return rounds * _shared_size(1, "layers of a round", params=params)
    raise ValueError(
        f"with {rounds} rounds, dimension 0 of params must count the rounds, but its size is "
        f"{leading}; keep each array as w.reshape({rounds}, -1, *w.shape[1:]), sharded as "
        f"PartitionSpec(None, {axis!r}), so that no weights move between stages"
    )


def _batch_axes(
    given: str | Sequence[str] | None, mesh: Mesh, axis: str, x: Any
) -> tuple[str, ...]:
    """Under `jit`, an array shows only the Explicit axes that shard it."""
    stated = given or next(iter(jax.typeof(jax.tree.leaves(x)[0]).sharding.spec), None)
    names = (stated,) if isinstance(stated, str) else tuple(stated or ())
    others = [name for name in mesh.axis_names if name != axis]
    if not set(names) <= set(others) or len(set(names)) < len(names):
        raise ValueError(
            f"the rows are to be split over {stated!r}, but every stage needs all of them; in "
            f"batch_axes, here and in the Loader, name only the other axes, {others}, each once"
        )
    return names


def _checked(layer: Callable[..., X]) -> Callable[..., X]:
    def described(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)

    def call(weights: Any, x: X, /, **extras: Any) -> X:
        before, taken = dict(jax.tree.leaves_with_path(weights)), described(x)
        y = layer(weights, x, **extras)
        # An NNX variable is changed through an attribute. The change would be lost, and dropout
        # would draw the same mask in every microbatch and step.
        for path, leaf in jax.tree.leaves_with_path(weights):
            if path and isinstance(path[-1], GetAttrKey) and before.get(path) is not leaf:
                raise ValueError(
                    f"the layer changes params{keystr(path)}, which a pipeline cannot keep; give "
                    "it no state but its weights, and draw random numbers from pipeline's `key`"
                )
        if described(y) != taken:
            raise ValueError(
                f"the layer takes {taken} and returns {described(y)}; the next layer gets "
                "what it returns, so the two must have the same structure, shapes and dtypes"
            )
        return y

    return call
