"""What decides a dataset's rows besides its length, for a resume to compare. No I/O.

A mixture of endless sources has the same length whatever its weights. Grain has no public way to
ask for them, so this file alone reads its private names, and a test holds them.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sized
from typing import Any

from spmd.rows.packing import Packed

WEIGHTS = "the mixture's weights"


def fingerprinted(fingerprint: Any) -> dict[str, str]:
    """A user's own, by name. As text, it reads the same before and after it has been stored."""
    if fingerprint is None:
        return {}
    parts = fingerprint if isinstance(fingerprint, dict) else {None: fingerprint}
    try:
        return {
            "the fingerprint" + ("" if name is None else f"'s {name}"): json.dumps(
                part, sort_keys=True, ensure_ascii=False
            )
            for name, part in parts.items()
        }
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"fingerprint is {fingerprint!r} ({error}); "
            "use text, numbers, or lists and dicts of them"
        ) from None


def recipe_of(dataset: Any) -> dict[str, str]:
    found: dict[str, list[str]] = {}
    for name, value in _settings(dataset):
        found.setdefault(name, []).append(value)
    return {name: ", ".join(each) for name, each in found.items()}


def _settings(node: Any) -> Iterator[tuple[str, str]]:
    if isinstance(node, Packed):
        yield "the packing", node.fingerprint
    if not any(kind.__module__.startswith("grain.") for kind in type(node).__mro__):
        return
    fields = vars(node)
    if shares := getattr(fields.get("_selection_map", node), "_proportions", None):
        yield WEIGHTS, ":".join(f"{share / sum(shares):.4g}" for share in shares)
    if "Shuffle" in type(node).__name__ and "_seed" in fields:
        yield "the seeds of Grain's shuffles", str(fields["_seed"])
    if isinstance(source := fields.get("_source"), Sized):
        yield "the lengths of Grain's sources", str(len(source))
    for inner in (*fields.get("_parents", ()), fields.get("_map_parent"), source):
        yield from _settings(inner)
