"""Plain nested values as JSON. Unlike a pickle, it can be taken from the network. No I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

_MAPPINGS: dict[str, Any] = {"Counter": Counter, "dict": dict}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "bytes": bytes, "bytearray": bytearray}


def encode(value: Any, other: Callable[[Any], dict[str, Any]]) -> Any:
    """`other` is given each value that is not plain. All but simple values become a tagged list."""
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, int):
        return value if value.bit_length() < 64 else ["int", hex(value)]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, set):  # Its order differs from one process to the next.
        return ["set", *sorted((encode(item, other) for item in value), key=ascii)]
    for tag, kind in _MAPPINGS.items():
        if isinstance(value, kind):
            return [tag, *(encode(part, other) for pair in value.items() for part in pair)]
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return [tag, *(encode(item, other) for item in value)]
    return other(value)


def decode(encoded: Any, other: Callable[[dict[str, Any]], Any]) -> Any:
    if not isinstance(encoded, list):
        return other(encoded) if isinstance(encoded, dict) else encoded
    tag, *parts = (decode(part, other) for part in encoded)
    if tag == "int":
        return int(parts[0], 16)
    if tag == "complex":
        return complex(*parts)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(zip(parts[::2], parts[1::2])))
    return set(parts) if tag == "set" else _SEQUENCES[tag](parts)
