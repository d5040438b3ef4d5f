"""Whether a trainer failed under a wrapper that returned 0. No I/O.

A command may run many Python programs, and a probe or a clean-up may fail without harm. So the
programs are ranked by how much each looks like a trainer, and only the highest rank counts.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from spmd_supervisor.protocol import notes

MOST_BYTES = 16 * 1024 * 1024
_SNIPPET, _PROGRAM, _USES_A_FRAMEWORK, _TRAINER = range(4)


@dataclass
class Program:
    pid: int
    # Each event, with its place in the journal.
    events: dict[str, int] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        if notes.TRAINS in self.events:
            return _TRAINER
        if notes.LOADS in self.events:
            return _USES_A_FRAMEWORK
        is_a_snippet = notes.INLINE in self.events and notes.PIPED not in self.events
        return _SNIPPET if is_a_snippet else _PROGRAM

    @property
    def since(self) -> int:
        return self.events.get(notes.LOADS, min(self.events.values()))

    @property
    def last_seen(self) -> int:
        return max(self.events.values())

    def has_failed(self, *, accounted_for: bool) -> bool:
        """By an exit code or a signal only where that cannot be the wrapper's to interpret."""
        if notes.RAISES in self.events:
            return True
        # A Python launcher may end its workers as it likes.
        has_vanished = notes.STARTS in self.events and notes.ENDS not in self.events
        has_vanished &= not accounted_for
        counts = notes.PIPED in self.events or notes.TRAINS in self.events
        return counts and (has_vanished or notes.EXITS in self.events)

    @property
    def may_be_retried(self) -> bool:
        """A shell never learns that a program failed in a pipeline, so it did not get over that."""
        in_a_pipeline = notes.PIPED in self.events and notes.INLINE not in self.events
        return self.rank < _TRAINER and not in_a_pipeline


def failed_trainer(journal: str, accounted_for: Collection[int]) -> int | None:
    """The first one's pid. `accounted_for` are the command's process and those that still run."""
    programs = _programs(journal)
    top = max((program.rank for program in programs), default=_SNIPPET)
    likeliest = [program for program in programs if _SNIPPET < program.rank == top]
    newest = max((trainer.since for trainer in likeliest), default=0)
    failed = [
        trainer
        for trainer in likeliest
        if trainer.has_failed(accounted_for=trainer.pid in accounted_for)
        and not (trainer.may_be_retried and newest > trainer.last_seen)
    ]
    return min(failed, key=lambda trainer: trainer.last_seen).pid if failed else None


def trainers(journal: str) -> set[int]:
    """The pids of those that have begun to train."""
    return {program.pid for program in _programs(journal) if program.rank == _TRAINER}


def trains_elsewhere(journal: str) -> bool:
    """Whether the first program only starts the trainer, or has become another program."""
    first, *others = _programs(journal) or [Program(0)]
    return any(other.pid == first.pid or other.rank > max(first.rank, _PROGRAM) for other in others)


def has_a_framework(journal: str) -> bool:
    return any(program.rank >= _USES_A_FRAMEWORK for program in _programs(journal))


def _programs(journal: str) -> list[Program]:
    programs: list[Program] = []
    by_pid: dict[str, Program] = {}
    for place, line in enumerate(journal.splitlines()):
        pid, _, event = line.partition(" ")
        if not pid.isdecimal():
            continue
        if pid not in by_pid or event == notes.STARTS:
            by_pid[pid] = Program(int(pid))
            programs.append(by_pid[pid])
        by_pid[pid].events[event] = place
    return programs
