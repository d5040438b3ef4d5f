"""The words that a plan's text and its picture share."""

from collections.abc import Sequence

from spmd.layout.tpus import topology_text
from spmd.wording import count
from spmdjob.cli.views.words import mesh_words
from spmdjob.planning.layout import AxisPlan, Seat
from spmdjob.planning.plan import Plan


def headline(plan: Plan) -> str:
    spec = plan.job.spec
    slices = f"{spec.slices:,} slices of " * (spec.slices > 1)
    return f"{plan.job.name}: {slices}{spec.accelerator}, mesh {mesh_words(spec.shape)}"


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


def span(numbers: range) -> str:
    last = numbers.stop - 1
    return str(last) if last == numbers.start else f"{numbers.start}-{last}"
