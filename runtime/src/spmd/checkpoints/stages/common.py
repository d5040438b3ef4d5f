"""Where each stage keeps its checkpoints, and which of them count.

The folders' names are a stored format.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

from spmd.checkpoints.folder import StepFolder, newest_first
from spmd.checkpoints.reading import DamageError
from spmd.wording import count, name_some

_NAME = re.compile(r"stage-\d+-of-(\d+)")


def folder_of_stage(directory: str, stage: int, stages: int) -> str:
    return f"{directory.rstrip('/')}/stage-{stage}-of-{stages}"


def names_in_use(folder: StepFolder, place: Any) -> list[str]:
    """The names in `place`, but for the folders of stages that never began a checkpoint."""
    names = sorted(folder.names(place))
    return [n for n in names if not _NAME.fullmatch(n) or newest_first(folder.names(place / n))]


def advice_on_stages(folder: StepFolder) -> str:
    """For a reader that finds no step. It is empty unless stages have saved in this folder."""
    if found := list(filter(_NAME.fullmatch, names_in_use(folder, folder.path))):
        return (
            f"{folder.path} holds the stages of a Pipeline, each in a folder of its own; name one "
            f"of those, such as {folder.path / found[0]}"
        )
    return ""


def require_same_stages(directory: object, names: Collection[str], stages: int) -> None:
    """The run would otherwise begin again from nothing, beside checkpoints that it cannot use."""
    counts = {int(found[1]) for found in map(_NAME.fullmatch, names) if found}
    if others := (counts | ({1} if newest_first(names) else set())) - {stages}:
        raise ValueError(
            f"{directory} holds a run of {count(min(others), 'stage')}, and this one has {stages}; "
            "use as many islands as before, or another folder"
        )


def common_steps(steps_of_stage: Sequence[Collection[int]]) -> set[int]:
    """No stage begins a checkpoint until all have committed the last, so none gets two ahead."""
    common = set.intersection(*map(set, steps_of_stage))
    if not common and len(set().union(*steps_of_stage)) > 1:
        held = [f"stage {i} has {sorted(steps)[-3:]}" for i, steps in enumerate(steps_of_stage)]
        raise DamageError(
            f"no step is in every stage's checkpoint folder: {name_some(held)}. Bring the missing "
            "ones back from a copy, or use another folder to start again"
        )
    return common
