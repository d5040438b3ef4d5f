"""Nested batches, taken apart into leaves and put together again, without a framework.

Mappings, tuples, named tuples, dataclasses and lists nest. A list of plain numbers, or of such
lists, is a leaf: that is how tokenizers and Hugging Face datasets give an array.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Optional, Union

import numpy as np

Key = Union[str, int]
Path = tuple[Key, ...]


class Node(NamedTuple):
    """A container: its type, its keys, and for each key a container or None for a leaf."""

    kind: type
    keys: tuple[Key, ...]
    children: tuple[Node | None, ...]


Nesting = Optional[Node]
Whole = Callable[[Path, Any], bool]


def flatten(value: Any, whole: Whole | None = None) -> tuple[Nesting, list[Any]]:
    """A container for which `whole` is true is a leaf."""
    leaves: list[Any] = []
    return _walk(value, leaves, (), whole), leaves


def _walk(value: Any, leaves: list[Any], path: Path, whole: Whole | None) -> Nesting:
    is_leaf = isinstance(value, (np.ndarray, np.generic, int, float))
    opened = None if is_leaf or (whole and whole(path, value)) else _open(value)
    if opened is None:
        leaves.append(value)
        return None
    kind, entries = opened
    children = [_walk(child, leaves, (*path, key), whole) for key, child in entries.items()]
    return Node(kind, tuple(entries), tuple(children))


def _open(value: Any) -> tuple[type, dict[Any, Any]] | None:
    if isinstance(value, Mapping):
        # Sorted, so that hosts whose keys came in different orders still match.
        return dict, {key: value[key] for key in sorted(value, key=str)}
    if isinstance(value, tuple):
        fields = getattr(value, "_fields", None)
        return (
            (type(value), dict(zip(fields, value))) if fields else (tuple, dict(enumerate(value)))
        )
    if isinstance(value, list):
        return None if _holds_scalars(value) else (list, dict(enumerate(value)))
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return type(value), {f.name: getattr(value, f.name) for f in fields if f.init}
    return None


def _holds_scalars(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return value is None or isinstance(value, (list, int, float, complex, str, bytes, np.generic))


def unflatten(nesting: Nesting, leaves: Iterator[Any]) -> Any:
    if nesting is None:
        return next(leaves)
    children = [unflatten(child, leaves) for child in nesting.children]
    if nesting.kind in (list, tuple):
        return nesting.kind(children)
    entries: dict[Any, Any] = dict(zip(nesting.keys, children))
    return entries if nesting.kind is dict else nesting.kind(**entries)


def paths(nesting: Nesting) -> list[Path]:
    if nesting is None:
        return [()]
    pairs = zip(nesting.keys, nesting.children)
    return [(key, *rest) for key, child in pairs for rest in paths(child)]


def leaf_name(path: Path, root: str = "data") -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def to_json(nesting: Nesting) -> Any:
    """For a host that has no data, and so must learn the nesting from another."""
    if nesting is None:
        return None
    kind = nesting.kind
    return [kind.__module__, kind.__qualname__, nesting.keys, [*map(to_json, nesting.children)]]


def from_json(encoded: Any) -> Nesting:
    if encoded is None:
        return None
    module, name, keys, children = encoded
    try:
        kind: Any = functools.reduce(getattr, name.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        # The class was defined inside a function. Its fields are all that a step can depend on.
        make_class: Any = namedtuple
        kind = make_class(name.rpartition(".")[2], keys)
    return Node(kind, tuple(keys), tuple(map(from_json, children)))
