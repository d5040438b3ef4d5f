"""Keeps the children of a process that has joined a job from joining it in the same place."""

from __future__ import annotations

import os

from spmd.launch import Rendezvous

# Holds "<pid> <seat>" once a process has joined, so that its children know that the seat is taken.
_SEAT = "SPMD_SEAT"


def _seat(rendezvous: Rendezvous | None) -> str:
    # The script's own call may have chosen another port than `find_rendezvous` does.
    return f"{rendezvous.process_id}/{rendezvous.processes}" if rendezvous else "alone"


def take_seat(rendezvous: Rendezvous | None) -> None:
    os.environ[_SEAT] = f"{os.getpid()} {_seat(rendezvous)}"


def an_ancestor_has_joined(rendezvous: Rendezvous | None) -> bool:
    pid, _, seat = os.environ.get(_SEAT, "").partition(" ")
    return seat == _seat(rendezvous) and pid != str(os.getpid())
