"""Where each stage keeps its checkpoints, and which of them count. No I/O.

The folders' names are a stored format.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from spmd.checkpoints.folder import newest_first
from spmd.checkpoints.reading import DamageError
from spmd.wording import count, name_some

_NAME = re.compile(r"stage-\d+-of-(\d+)")


def folder_of_stage(directory: str, stage: int, stages: int) -> str:
    return f"{directory.rstrip('/')}/stage-{stage}-of-{stages}"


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
