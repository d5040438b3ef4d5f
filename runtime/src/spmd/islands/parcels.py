"""Arrays that one process sends to one opposite number, outside any round.

A *parcel* has a label that its receiver asks for, a head in JSON, and some buffers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spmd.islands.cargo import Array, as_bytes
from spmd.islands.link import Link, Message

PARCEL = "parcel"

_OPENS, _PIECE, _CLOSES = "opens", "piece", "closes"
_PIECE_BYTES = 2**22


class Parcel(NamedTuple):
    head: Any
    # They arrive as flat arrays of uint8.
    buffers: Sequence[Array]


def send_parcel(link: Link, label: str, parcel: Parcel) -> None:
    """It never waits, so two islands may send to each other at once."""
    contents = list(map(as_bytes, parcel.buffers))
    link.send([PARCEL, label, _OPENS, parcel.head, list(map(len, contents))])
    for number, content in enumerate(contents):
        for start in range(0, len(content), _PIECE_BYTES):
            link.send([PARCEL, label, _PIECE, number, start], content[start : start + _PIECE_BYTES])
    link.send([PARCEL, label, _CLOSES])


class Mailbox:
    """A label is used again only after its parcel has been collected."""

    def __init__(self) -> None:
        self._arriving: dict[str, Parcel] = {}
        self.whole: dict[str, Parcel] = {}

    def room(self, message: Message, size: int) -> memoryview:
        _, label, _, number, start = message
        return self._arriving[label].buffers[number][start : start + size].data

    def take(self, message: Message) -> None:
        _, label, verb, *rest = message
        if verb == _OPENS:
            self._arriving[label] = Parcel(rest[0], [np.empty(size, np.uint8) for size in rest[1]])
        elif verb == _CLOSES:
            self.whole[label] = self._arriving.pop(label)
