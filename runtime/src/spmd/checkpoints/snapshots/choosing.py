"""Which snapshot a job resumes from, given what each process holds. No I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from spmd.checkpoints.snapshots.shelf import NOBODY, Label
from spmd.wording import name_some

# A process, and the number of one of its buffers.
Source = tuple[int, int]


class Choice(NamedTuple):
    """`step` is None if no snapshot will do. `why` explains a resume from before `newest`."""

    step: int | None
    newest: int | None
    why: str = ""
    # For each process, where its shards are.
    sources: Sequence[Source] = ()


def choose(shelves: Sequence[Sequence[Label | None]]) -> Choice:
    """The newest step of which every process's shards are whole somewhere."""
    by_step: dict[int, dict[Source, Label]] = defaultdict(dict)
    for process, labels in enumerate(shelves):
        for number, label in enumerate(labels):
            if label is not None:
                by_step[label.step][process, number] = label
    newest, why = max(by_step, default=None), "no host holds a snapshot"
    not_finite = ""
    for step, held in sorted(by_step.items(), reverse=True):
        if any(label.owners == NOBODY for label in held.values()):
            not_finite = not_finite or f"the state of step {step} was not finite"
            continue
        if others := {label.processes for label in held.values()} - {len(shelves)}:
            why = f"the snapshots are of {min(others)} processes, and this job has {len(shelves)}"
            continue
        sources = _sources(held, len(shelves))
        if lost := [f"process {at}" for at, source in enumerate(sources) if source is None]:
            why = f"no host has a whole snapshot of the shards of {name_some(lost)}"
            continue
        return Choice(step, newest, not_finite, list(filter(None, sources)))
    return Choice(None, newest, not_finite or why)


def _sources(held: dict[Source, Label], processes: int) -> list[Source | None]:
    own: dict[int, Source] = {}
    by_owners: dict[int, list[Source]] = defaultdict(list)
    for source, label in held.items():
        owners = int(label.owners, 16)
        by_owners[owners].append(source)
        if owners >> source[0] & 1:
            own.setdefault(source[0], source)

    def from_a_peer(process: int) -> Source | None:
        holders = next((h for owners, h in by_owners.items() if owners >> process & 1), None)
        return holders[process % len(holders)] if holders else None

    return [own.get(process) or from_a_peer(process) for process in range(processes)]
