"""What is known of a checkpoint beside its state. The JSON is a stored format. No I/O."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

NOTES, NOTES_DRAFT = "spmd-notes.json", "spmd-notes.tmp"


class Notes(NamedTuple):
    """The defaults stand for a checkpoint that has none, such as one of release 0.1.0."""

    # None if the script gave none, or one that was not finite.
    metric: float | None = None
    best_mode: str = "min"
    # None if the state was not examined.
    finite: bool | None = None
    # If it is not finite, where: "NaN in params.w".
    fault: str = ""
    # The leaves that have held inf or NaN from the run's start, each with its level.
    excused: Mapping[str, int] | None = None
    # `keep_every` chose it, so it is never removed.
    lasting: bool = False


_KINDS = {
    "metric": float,
    "best_mode": str,
    "finite": bool,
    "fault": str,
    "excused": dict,
    "lasting": bool,
}


def encode(notes: Notes) -> bytes:
    return json.dumps(notes._asdict(), allow_nan=False).encode()


def decode(encoded: bytes) -> Notes:
    """What is garbled, or is of a later release, is left out. The state may be whole without it."""
    try:
        fields = dict(json.loads(encoded))
    except (TypeError, ValueError):
        return Notes()
    known: dict[str, Any] = {name: x for name, x in fields.items() if type(x) is _KINDS.get(name)}
    return Notes(**known)
