"""A tree of arrays, sharded or not, as the files that Hugging Face's `from_pretrained` reads."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from spmd.checkpoints.export_plan import FILE_BYTES
from spmd.checkpoints.exporting import Model, export, small_files
from spmd.checkpoints.listing import named_directory
from spmd.jax._internals import peers_of
from spmd.jax._reusing import open_folder


def export_safetensors(
    tree: Any,
    folder: str | os.PathLike[str],
    *,
    convert: Callable[[Any], Any] | None = None,
    config: Any = None,
    tokenizer: Any = None,
    dtype: Any = None,
    max_file_bytes: int = FILE_BYTES,
) -> None:
    """Write arrays for `from_pretrained`. Every host must call it, and none holds them all.

    It replaces an earlier export in the folder, and refuses to replace anything else.

    Args:
      tree: the parameters. Each is named by its keys, joined with dots.
      folder: a folder or bucket that all hosts share.
      convert: takes the tree, and returns one with Hugging Face's names and layouts. It runs under
        `jax.jit`, which computes only one file's arrays at a time.
      config: a dict or a transformers config, for `config.json`.
      tokenizer: a transformers tokenizer or processor, to be saved beside the weights.
      dtype: what to cast floating-point arrays to; by default each keeps its own.
      max_file_bytes: the most that the arrays of one file take. A host holds one file at a time.
    """
    from safetensors.numpy import save

    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype is {dtype!r}; use a floating-point one, such as jnp.bfloat16")
    store = open_folder(named_directory("folder", folder))

    def dtype_of(array: Any) -> Any:
        is_cast = dtype is not None and jnp.issubdtype(array.dtype, jnp.floating)
        return np.dtype(dtype if is_cast else array.dtype)

    def arrays_named(names: list[str]) -> list[Any]:
        def pick(converted: Any) -> list[Any]:
            arrays = _by_name(converted)
            return [arrays[name] for name in names]

        return pick(tree) if convert is None else jax.jit(lambda x: pick(convert(x)))(tree)

    def gather(names: list[str], is_mine: bool) -> dict[str, Any]:
        kept = {}
        for name, array in zip(names, arrays_named(names)):
            whole = _on_each_device(array)  # It needs every host's devices.
            if is_mine:
                # safetensors takes an array's memory as it lies, whatever its strides.
                kept[name] = np.array(whole, dtype_of(array), order="C")
        return kept

    def describe() -> Model:
        likes = _by_name(tree if convert is None else jax.eval_shape(convert, tree))
        for each in set(map(dtype_of, likes.values())):  # Before an earlier export is removed.
            save({"": np.zeros(1, each)})
        sizes = {name: math.prod(x.shape) * dtype_of(x).itemsize for name, x in likes.items()}
        return Model(sizes, gather, save, small_files(config, tokenizer))

    export(store, peers_of(range(jax.process_count())), describe, max_file_bytes)


def _by_name(tree: Any) -> dict[str, Any]:
    arrays = {}
    for keys, leaf in jax.tree_util.tree_leaves_with_path(tree):
        # Flax keeps each array in a box, which is no part of its name.
        is_boxed = len(keys) > 1 and keys[-1] == jax.tree_util.GetAttrKey("value")
        name = jax.tree_util.keystr(keys[:-1] if is_boxed else keys, simple=True, separator=".")
        if name in arrays:
            raise ValueError(f"two arrays are both called {name}; rename one")
        dtype = getattr(leaf, "dtype", None)
        if dtype is None or not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
            what = f"a {type(leaf).__name__}" if dtype is None else f"of dtype {dtype}"
            raise TypeError(
                f"{name or 'the tree'} is {what}, which safetensors cannot hold; export the "
                "parameters alone, such as nnx.state(model, nnx.Param)"
            )
        arrays[name] = leaf
    return arrays


def _on_each_device(array: Any) -> Any:
    """Always a new array, because one that NumPy has read keeps that copy for as long as it lives.

    It waits, or a host that keeps nothing would run ahead and fill its devices.
    """
    if not isinstance(array, jax.Array):
        return array
    sharding = array.sharding
    unsplit = PartitionSpec()  # type: ignore[no-untyped-call, unused-ignore]
    whole = NamedSharding(sharding.mesh, unsplit) if hasattr(sharding, "mesh") else None
    return jax.jit(jnp.copy, out_shardings=whole)(array).block_until_ready()
