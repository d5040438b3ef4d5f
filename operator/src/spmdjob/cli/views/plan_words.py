"""The words of a plan's text and of its picture."""

from collections.abc import Sequence

from spmd.layout.tpus import topology_text
from spmd.wording import count
from spmdjob.cli.views.words import mesh_words, number_runs, slice_noun
from spmdjob.planning.layout import AxisPlan, Seat
from spmdjob.planning.plan import Plan
from spmdjob.planning.staging import Staging

_MOST_RUNS = 8
_MOST_STAGES = 8


def headline(plan: Plan) -> str:
    spec = plan.job.spec
    slices = f"{count(spec.slices, slice_noun(spec.shape))} of " * (spec.slices > 1 or spec.islands)
    return f"{plan.job.name}: {slices}{spec.accelerator}, mesh {mesh_words(spec.shape)}"


def size_words(plan: Plan) -> str:
    """Empty for a job that asks for one size."""

    def listed(numbers: Sequence[int]) -> str:
        runs = number_runs(numbers)
        return ", ".join([*runs[: _MOST_RUNS - 2], "...", runs[-1]] if runs[_MOST_RUNS:] else runs)

    shape, skipped = plan.job.spec.shape, plan.skipped_sizes
    if not (shape.elastic or skipped):
        return ""
    unfit = f"; the mesh cannot take {listed(skipped)}" if skipped else ""
    return f"{listed(shape.sizes)} {slice_noun(shape)}s{unfit}"


def first_slice(plan: Plan) -> str:
    """What a map shows. Empty if that is the whole job."""
    shape = plan.job.spec.shape
    return "" if shape.slices == 1 else "each island" if shape.islands else "slice 0"


def ring_words(axis: AxisPlan) -> str:
    if axis.chips is None or axis.strides is None:
        return count(axis.hosts, "host")
    if max(axis.chips) == 1:
        return "one device" if axis.size == axis.slices else "one chip"
    apart = f", {topology_text(axis.strides)} apart" * (max(axis.strides) > 1)
    return f"{topology_text(axis.chips)} chips{apart}"


def drawn_axes(plan: Plan) -> list[tuple[int, AxisPlan]]:
    """Those with more than one position inside a slice."""
    return [(i, axis) for i, axis in enumerate(plan.layout.axes) if axis.size > axis.slices]


def cell_words(seats: Sequence[Seat]) -> str:
    return ",".join(dict.fromkeys(str(seat.position) for seat in seats))


def timetable_lines(staging: Staging, width: int) -> list[str]:
    """None of a timetable that is too large to draw, nor of PyTorch's, which has its own order."""
    table = staging.timetables[0]
    cell = len(str(table.microbatches - 1)) + 1
    if (
        not staging.axis
        or table.stages > _MOST_STAGES
        or len("Stage 0 ") + table.ticks * cell > width
    ):
        return []
    return [
        f"Stage {stage} " + "".join(("." if n is None else str(n)).rjust(cell) for n in turns)
        for stage, turns in enumerate(staging.turns())
    ]


def span(numbers: range) -> str:
    if not numbers:
        return "none"
    last = numbers.stop - 1
    return str(last) if last == numbers.start else f"{numbers.start}-{last}"
