"""A state as it is stored. No I/O. The names and the table of values are a stored format.

Orbax joins a leaf's keys with dots, and uses that as a path. A state whose keys do not survive this
is stored flat, as `{"leaves": {name: leaf}}`, and any other as `{"state": state}`. A leaf that
Orbax cannot hold is None there, and stands under the same name in a table of values.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import quote

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore

from spmd.checkpoints.leaves import cannot_hold, fingerprint

NESTED, FLAT = "state", "leaves"
PLAIN_TYPES = (type(None), int, float, complex, str, bytes)
_PLAIN_KEY = re.compile(r"\w[\w.:~+ -]*(/[\w~][\w.:~+ -]*)*", re.ASCII)


class Leaf(NamedTuple):
    keys: tuple[Any, ...]
    value: Any

    @property
    def shown(self) -> str:
        """As the script would write it."""
        return jax.tree_util.keystr(self.keys) or "value"

    @property
    def dotted(self) -> str:
        return ".".join([NESTED, *self.texts])

    @property
    def quoted(self) -> str:
        return quote(f"state{jax.tree_util.keystr(self.keys)}", safe="")

    @property
    def texts(self) -> list[str]:
        return [jax.tree_util.keystr((key,), simple=True) for key in self.keys]


class Packed(NamedTuple):
    tree: dict[str, Any]
    values: dict[str, Any]
    # As the leaves are shown: each one's entry in the table, or else what the tree has of it.
    stored: dict[str, Any]


def flatten(state: Any) -> tuple[list[Leaf], Any]:
    """None is a leaf too, since a number may take its place in the course of a run."""
    try:
        pairs, structure = jax.tree_util.tree_flatten_with_path(state, lambda x: x is None)
    except (TypeError, ValueError):
        _refuse_mixed_keys(state, "")
        raise
    return [Leaf(*pair) for pair in pairs], structure


def _refuse_mixed_keys(part: Any, name: str) -> None:
    if type(part) is dict and len(kinds := sorted({type(key).__name__ for key in part})) > 1:
        what = f"a dict with keys of the types {' and '.join(kinds)}"
        raise cannot_hold(name or "value", what, "use keys of one type, which JAX can sort")
    if isinstance(part, (Mapping, list, tuple)):
        for key, child in part.items() if isinstance(part, Mapping) else enumerate(part):
            _refuse_mixed_keys(child, f"{name}[{key!r}]")


def pack(state: Any) -> Packed:
    leaves, structure = flatten(state)
    is_nested = _has_plain_names(state)
    if twice := repeated([leaf.shown for leaf in leaves]):
        raise ValueError(f"two parts of the state are both called {twice[0]}; rename one")
    tree, values, stored = {}, {}, {}
    for leaf in leaves:
        name = leaf.dotted if is_nested else leaf.quoted
        tree[name] = stored[leaf.shown] = storable(leaf)
        if entry := _table_entry(name, tree[name]):
            tree[name], values[name], stored[leaf.shown] = None, entry, entry
    if is_nested:
        return Packed({NESTED: structure.unflatten(tree.values())}, values, stored)
    return Packed({FLAT: tree}, values, stored)


def _has_plain_names(state: Any) -> bool:
    """Every part has a dotted name of its own, which means nothing special in a path."""

    def is_end(part: Any) -> bool:
        return part is None or (isinstance(part, (dict, list, tuple)) and not part)

    ends = [keys for keys, _ in jax.tree_util.tree_leaves_with_path(state, is_end)]
    paths = {keys[: depth + 1] for keys in ends for depth in range(len(keys))}
    parts = [Leaf(keys, None) for keys in paths]
    is_plain = all(_PLAIN_KEY.fullmatch(part.texts[-1]) for part in parts)
    return is_plain and not repeated([part.dotted for part in parts])


def repeated(names: list[str]) -> list[str]:
    return [name for name, times in Counter(names).items() if times > 1]


def fingerprints(packed: Packed) -> dict[str, str]:
    return {
        name: f"{x.dtype}{list(x.shape)} on the mesh"
        if isinstance(x, jax.Array)
        else fingerprint(x)
        for name, x in packed.stored.items()
    }


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_on_the_mesh(leaf: Any) -> bool:
    """False for what each host has its own copy of: NumPy, numbers, a bare `jnp.zeros(())`."""
    sharding = getattr(leaf, "sharding", None)
    if sharding is None or not getattr(leaf, "committed", True):
        return False
    return jax.process_count() == 1 or not sharding.is_fully_addressable


def storable(leaf: Leaf) -> Any:
    value, kind = leaf.value, type(leaf.value).__name__
    if re.search(r" at 0x[0-9a-f]+>\]", leaf.shown):
        raise cannot_hold(leaf.shown, "under a key with no lasting name", "use text as the key")
    if isinstance(value, PLAIN_TYPES) and not isinstance(value, complex):
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise cannot_hold(leaf.shown, f"a {kind}", "keep its data and its mask as two arrays")
    if not isinstance(value, (jax.Array, np.ndarray, np.generic, complex)):
        instead = "use arrays, numbers, text or None, in containers that JAX knows"
        if isinstance(value, np.random.Generator):
            instead = "use its bit_generator.state"
        raise cannot_hold(leaf.shown, f"a {kind}", instead)
    array: Any = jax.random.key_data(leaf.value) if is_key(value) else value
    if not is_on_the_mesh(value):
        array = np.array(array) if isinstance(array, jax.Array) else np.asarray(array)
        array = array.astype(array.dtype.newbyteorder("=")) if not array.dtype.isnative else array
    if not _can_store(array.dtype):
        raise cannot_hold(leaf.shown, f"of dtype {array.dtype}", "use a common dtype of numbers")
    return array


@cache
def _can_store(dtype: np.dtype[Any]) -> bool:
    if not (dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number)):
        return False
    spec = {"driver": "zarr", "kvstore": "memory://"}
    try:
        tensorstore.open(spec, dtype=tensorstore.dtype(dtype), shape=[1], create=True).result()
    except (TypeError, ValueError):
        return False
    return True


def _table_entry(name: str, value: Any) -> dict[str, Any] | None:
    if isinstance(value, str):
        # Orbax takes the name for a JSON pointer.
        is_safe = value.isprintable() and not re.search("[/~]", name)
        return None if is_safe else {"literal": ascii(str.__str__(value))}
    if isinstance(value, bytes):
        return {"literal": repr(bytes(value))}
    if isinstance(value, int):
        return None if -(2**63) <= value < 2**63 else {"literal": hex(value)}
    if getattr(value, "size", None) == 0:
        return {"shape": list(value.shape), "dtype": value.dtype.name}
    return None


def from_table(entry: dict[str, Any]) -> Any:
    if "literal" in entry:
        return ast.literal_eval(entry["literal"])
    return np.empty(entry["shape"], jnp.dtype(entry["dtype"]))
