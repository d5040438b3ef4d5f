"""One checkpoint by its leaves' dotted names, of which any few can be read. It only reads."""

from __future__ import annotations

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import jax
import numpy as np
import orbax.checkpoint as ocp

from spmd.checkpoints.listing import LeafInfo, Leaves
from spmd.jax import _packing
from spmd.jax._orbax import _by_name, _finding_damage
from spmd.jax._packing import FLAT

# One key of `jax.tree_util.keystr`: quoted text, something else in brackets, or an attribute.
_KEY = re.compile(
    r"""\[('(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*")]|\[(?:<flat index )?(.*?)>?]|\.(\w+)"""
)


class Stored:
    def __init__(self, place: Any) -> None:
        self._path, self._handler = place / "state", ocp.PyTreeCheckpointHandler()
        with _finding_damage():
            table = json.loads((place / "data/metadata").read_bytes()).get("values", {})
            (self._path / "_METADATA").read_bytes()  # Orbax takes any error for its absence.
            self._tree = self._handler.metadata(self._path).tree
        stored = _by_name(self._tree)
        if FLAT in self._tree:
            keys = [_keys_in(unquote(name).removeprefix("state")) for name in stored]
        else:
            keys = [
                tuple(map(_plain_key, leaf.keys[1:])) for leaf in _packing.flatten(self._tree)[0]
            ]
        names = dotted_names(keys)
        self.keys = dict(zip(names, keys))
        # Orbax's metadata of each leaf, or the leaf itself if Orbax does not hold it.
        self.leaves = {
            name: _packing.from_table(table[own]) if own in table else leaf
            for name, (own, leaf) in zip(names, stored.items())
        }
        self._in_orbax = {n: own for n, own in zip(names, stored) if stored[own] is not None}

    def describe(self) -> Leaves:
        return {name: info_of(leaf) for name, leaf in self.leaves.items()}

    def read(self, how: Mapping[str, Any]) -> dict[str, Any]:
        """The leaves that `how` gives Orbax's RestoreArgs for."""
        names, structure = self._in_orbax, jax.tree.structure(self._tree)
        item = jax.tree.unflatten(structure, [0 if n in how else ocp.PLACEHOLDER for n in names])
        each = jax.tree.unflatten(structure, [how.get(name, ocp.RestoreArgs()) for name in names])
        with _finding_damage():
            args = ocp.args.PyTreeRestore(item=item, restore_args=each)
            values = _by_name(self._handler.restore(self._path, args=args))
        return {name: values[names[name]] if name in names else self.leaves[name] for name in how}

    def read_whole(self, names: list[str]) -> dict[str, Any]:
        """As NumPy's arrays and plain values."""
        kinds = {n: str if info_of(self.leaves[n]).dtype == "str" else np.ndarray for n in names}
        values = self.read({name: ocp.RestoreArgs(restore_type=kinds[name]) for name in names})
        scalars = [n for n in names if isinstance(self.leaves[n], ocp.metadata.ScalarMetadata)]
        return values | {name: np.asarray(values[name]).item() for name in scalars}


def dotted_names(paths: list[tuple[Any, ...]]) -> list[str]:
    """Where two leaves would have one name, as under "a.b" and "a": {"b"}, keys get quotes."""
    names = [".".join(map(str, keys)) for keys in paths]
    times = Counter(names)
    return [
        name if times[name] == 1 else ".".join(repr(k) if "." in str(k) else str(k) for k in keys)
        for name, keys in zip(names, paths)
    ]


def info_of(leaf: Any) -> LeafInfo:
    """Of a value, or of Orbax's metadata of one."""
    if isinstance(leaf, ocp.metadata.StringMetadata):
        return LeafInfo((), "str")
    if isinstance(leaf, ocp.metadata.ScalarMetadata):
        leaf = np.zeros((), leaf.dtype).item()
    if _packing.is_key(leaf):
        leaf = jax.eval_shape(jax.random.key_data, leaf)
    if hasattr(leaf, "dtype"):
        return LeafInfo(tuple(leaf.shape), np.dtype(leaf.dtype).name)
    return LeafInfo((), type(leaf).__name__)


def _plain_key(key: Any) -> Any:
    return key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key


def _keys_in(shown: str) -> tuple[Any, ...]:
    return tuple(
        ast.literal_eval(text) if text else int(other) if other.isdecimal() else other or attribute
        for text, other, attribute in _KEY.findall(shown)
    )
