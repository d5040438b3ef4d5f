"""Giving every host a text of each, whatever its length."""

from __future__ import annotations

from spmd.peers.group import Peers

# A store takes values of a few megabytes at most, and JSON may double a text's length.
_ROUND_CHARACTERS = 2**21


def everyones(peers: Peers, topic: str, text: str) -> list[str]:
    """Each member's ASCII text, in the members' order."""
    size = _ROUND_CHARACTERS // len(peers.members)
    rounds: list[list[str]] = []
    while not rounds or size in map(len, rounds[-1]):
        piece = text[len(rounds) * size :][:size]
        rounds.append(peers.settle(topic, piece, lambda pieces: list(pieces.values())))
    return ["".join(pieces) for pieces in zip(*rounds)]
