"""What a folder of checkpoints holds. Nothing here writes, or takes the lock."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from spmd.checkpoints.folder import StepFolder, checkpoint_directory
from spmd.checkpoints.reading import DamageError
from spmd.checkpoints.resuming import BEST, checked_step
from spmd.checkpoints.retention import ranked
from spmd.checkpoints.stages.common import advice_on_stages

_log = logging.getLogger("spmd")


class LeafInfo(NamedTuple):
    """A value that is no array has the shape (), and its type's name, such as "int", as dtype."""

    shape: tuple[int, ...]
    dtype: str


NONE = LeafInfo((), "NoneType")
Leaves = dict[str, LeafInfo]


@dataclass(frozen=True)
class CheckpointInfo:
    """One checkpoint in a folder."""

    step: int
    path: str
    metric: float | None
    finite: bool | None  # None if it was not examined.
    _describe: Callable[[], Leaves] = field(repr=False, compare=False)

    @cached_property
    def leaves(self) -> Leaves:
        """Each leaf's shape and dtype, by its dotted name. No array is read."""
        return {name: leaf for name, leaf in self._describe().items() if leaf != NONE}


def checkpoints_in(folder: StepFolder, describe: Callable[[int], Leaves]) -> list[CheckpointInfo]:
    """The oldest first."""

    def leaves(step: int) -> Leaves:
        with naming_damage(folder, step):
            return describe(step)

    def info(step: int) -> CheckpointInfo:
        notes, path = folder.step_notes(step), str(folder.place(step))
        return CheckpointInfo(step, path, notes.metric, notes.finite, partial(leaves, step))

    steps = sorted(_our_steps(folder))
    if not steps and (advice := advice_on_stages(folder)):
        _log.warning("%s", advice)
    return [info(step) for step in steps]


def choose_step(folder: StepFolder, step: int | str | None) -> int:
    """By default the latest finite one. No other stands in for one that is missing or damaged."""
    step = checked_step(step)
    if step == BEST and (best := ranked(folder.all_notes())):
        return best[0].step
    passed_over = ""
    for held in _our_steps(folder):
        fault = folder.step_notes(held).fault if step is None else ""
        if step in (None, held) and not fault:
            if passed_over:
                _log.warning("%s, so step %d is read. Pass step= to choose", passed_over, held)
            return held
        if fault:
            passed_over = passed_over or f"{folder.place(held)} has {fault}"
    if steps := sorted(_our_steps(folder)):
        lacks: dict[object, str] = {None: "none is finite; name one", BEST: "none has a metric"}
        raise FileNotFoundError(
            f"{folder.path} holds only steps {steps}, and {lacks.get(step, f'not step {step}')}"
        )
    raise FileNotFoundError(
        advice_on_stages(folder)
        or f"{folder.path} holds no checkpoint; name the folder that a Checkpointer of this "
        "framework was given, and pass any step as step="
    )


def _our_steps(folder: StepFolder) -> Iterator[int]:
    return filter(folder.looks_ours, folder.committed())


@contextmanager
def naming_damage(folder: StepFolder, step: int) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        others = sorted(set(_our_steps(folder)) - {step})
        fix = f"pass step= one of the others in {others}" if others else "the folder has no other"
        raise DamageError(f"{folder.place(step)} is damaged ({error}); {fix}") from None


def named_directory(argument: str, directory: str | os.PathLike[str]) -> str:
    """For a folder that is not the run's own, and so must never default to it."""
    if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
        raise ValueError(f"{argument} is {directory!r:.60}; use a folder, or a URL like gs://b/run")
    return checkpoint_directory(directory)
