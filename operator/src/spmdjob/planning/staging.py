"""A job's pipeline: its stages, and its timetable for some numbers of microbatches."""

import math
from dataclasses import dataclass

from spmd.layout.stages import Timetable
from spmdjob.api.shape import Shape
from spmdjob.errors import Invalid
from spmdjob.planning.layout import Layout
from spmdjob.planning.reading import Reading

_USUAL_AXIS = "stage"
# Times the number of stages.
_COMPARED = (1, 2, 4, 8)


@dataclass(frozen=True)
class Asked:
    """What the script says of its pipeline, and the manifest does not."""

    axis: str | None = None
    microbatches: int | None = None
    rounds: int | None = None

    def puts_stages_on_islands(self, shape: Shape) -> bool:
        """As `spmd.torch.Pipeline` does. An island's own mesh may have stages instead."""
        has_axis = self.axis or _USUAL_AXIS in [axis.name for axis in shape.mesh]
        return shape.islands and self != Asked() and not has_axis


@dataclass(frozen=True)
class Staging:
    # None if each island is a stage.
    axis: str | None
    stages: int
    rounds: int
    # The one that was asked for, or else a few to compare that the batch allows.
    timetables: list[Timetable]

    def turns(self) -> list[list[int | None]]:
        """Each stage's microbatch in each tick of the first timetable, or None while it is idle."""
        is_busy, microbatches, _ = self.timetables[0].work()
        return [
            [int(number) if busy else None for busy, number in zip(*stage, strict=True)]
            for stage in zip(is_busy, microbatches, strict=True)
        ]


def staging_of(
    shape: Shape, layout: Layout, reading: Reading | None, asked: Asked
) -> Staging | None:
    """None if nothing speaks of a pipeline."""
    sizes, rounds = layout.mesh.sizes, asked.rounds or 1
    axis = None if asked.puts_stages_on_islands(shape) else asked.axis or _USUAL_AXIS
    if axis and axis not in sizes:
        if asked == Asked():
            return None
        raise Invalid(
            f"the mesh {layout.mesh} has no axis {axis} for a pipeline's stages; "
            "add one to the manifest, or name another with --stage-axis"
        )
    stages, fitting = sizes[axis] if axis else shape.slices, []
    shards = math.prod(sizes[name] for name in reading.axes if name != axis) if reading else 1
    for number in [asked.microbatches] if asked.microbatches else [stages * n for n in _COMPARED]:
        table = Timetable(stages, number, rounds)
        try:
            table.check_batch(reading.rows_per_mesh if reading else None, shards)
            fitting.append(table)
        except ValueError as error:
            if asked.microbatches:
                raise Invalid(str(error)) from error
    return Staging(axis, stages, rounds, fitting)
