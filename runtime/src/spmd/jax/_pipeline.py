"""A stack of layers as a pipeline: what a script may pass, and how its batch is cut."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, Union

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import keystr

from spmd.jax._layer import naming_unstacked, require_stateless
from spmd.jax._staged import StageAxes, names_in
from spmd.jax._ticks import Remat, Ticks
from spmd.layout.stages import Timetable

X = TypeVar("X")
_Axes = Union[str, Sequence[str], None]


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
    batch_axes: _Axes = None,
    replica_axes: _Axes = None,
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
        again. False also keeps the results of matrix products, and one of
        `jax.checkpoint_policies` keeps what it names.
      batch_axes: the mesh axes that split the rows. By default the compiler chooses.
      replica_axes: the first of `batch_axes`, if they shard no weight. Gradients are summed over
        them once, and not for each microbatch. The layer then sees the rows of one position on
        these axes, so its own shardings must not name them.
      extras: arrays with a row for each of x's, such as masks, which no layer changes. The layer
        gets its microbatch's rows of each as a keyword argument.
      key: a random key. The layer gets one for that layer and microbatch, as the argument `key`.
    """
    if axis not in mesh.axis_names:
        raise ValueError(
            f"the mesh has no axis {axis!r} to put stages on; add one, or set axis to one of "
            f"{', '.join(mesh.axis_names)}"
        )
    if not isinstance(remat, bool) and not callable(remat):
        raise ValueError(f"remat is {remat!r}; use True, False or one of jax.checkpoint_policies")
    table, extras = Timetable(mesh.shape[axis], microbatches, rounds), _extras(extras, key)
    rows = _shared_size(0, "rows", x=x, extras=extras)
    over, copied = _row_axes(batch_axes, replica_axes, mesh, axis, x)
    table.check_batch(rows, math.prod(mesh.shape[name] for name in over))
    require_stateless(params)
    ticks = Ticks(StageAxes(mesh, axis, copied), table, remat, over)

    # Every microbatch takes rows from every data shard, so no row moves to another device.
    def cut(batch: jax.Array) -> Any:
        return batch.reshape(-1, microbatches, *batch.shape[1:]).swapaxes(0, 1)

    def join(parts: jax.Array) -> Any:
        return parts.swapaxes(0, 1).reshape(rows, *parts.shape[2:])

    @jax.jit
    def run(params: Any, x: X, extras: dict[str, Any], key: jax.Array | None) -> Any:
        inputs, extras = jax.tree.map(cut, (x, extras))
        return jax.tree.map(join, ticks.run(layer, params, inputs, extras, key))

    with naming_unstacked(params):
        table.check_layers(_count_layers(params, table.rounds, axis))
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
    if key is not None and not _is_one_key(key):
        raise ValueError(
            f"key is {key!r}; use one key, such as jax.random.key(0). Put rows' keys in extras"
        )
    return dict(extras or {})


def _is_one_key(key: Any) -> bool:
    kind = jax.typeof(key)
    is_typed = jnp.issubdtype(kind.dtype, jax.dtypes.prng_key)
    return bool(kind.ndim == 0 if is_typed else kind.ndim == 1 and kind.dtype == np.uint32)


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


def _row_axes(
    batch_axes: _Axes, replica_axes: _Axes, mesh: Mesh, axis: str, x: Any
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The batch axes and the replica axes. Under `jit`, x shows only its Explicit axes."""
    shown = next(iter(jax.typeof(jax.tree.leaves(x)[0]).sharding.spec), None)
    copied = names_in(replica_axes)
    over = names_in(shown if axis in names_in(shown) else batch_axes or shown or copied)
    others = [name for name in mesh.axis_names if name != axis]
    if not set(over) <= set(others) or len(set(over)) < len(over):
        raise ValueError(
            f"the rows are to be split over {list(over)}; every stage needs all of them, so in "
            f"batch_axes, here and in the Loader, name only axes among {others}, each once"
        )
    if over[: len(copied)] != copied:
        raise ValueError(
            f"replica_axes is {list(copied)}, and the rows are split over {list(over)}; put the "
            "replica axes first in batch_axes, here and in the Loader"
        )
    return over, copied
