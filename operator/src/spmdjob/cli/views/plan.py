"""A plan, as text. Its length is bounded whatever the job's size."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from spmd.layout.tpus import topology_text
from spmd.wording import count
from spmdjob.cli.views.plan_map import mesh_maps
from spmdjob.cli.views.plan_words import headline, ring_words, size_words, span, timetable_lines
from spmdjob.cli.views.words import mesh_words, slice_noun
from spmdjob.planning.plan import Plan, Reader
from spmdjob.planning.reading import Reading
from spmdjob.planning.staging import Staging

_MOST_READERS = 16
_MOST_RUNS = 4
_MOST_SLICES = 4
_MOST_SIZES = 8


def plan_view(plan: Plan, width: int, *, ascii_only: bool = False) -> RenderableType:
    parts: list[RenderableType] = [Text(headline(plan), "bold"), _table(None, [*_facts(plan)])]
    parts += [
        *_sizes(plan),
        Text(),
        *_axes(plan),
        Text(),
        *mesh_maps(plan, width, ascii_only=ascii_only),
        Text(),
    ]
    if plan.staging:
        parts += [*_pipeline(plan, plan.staging, width), Text()]
    if plan.reading is None:
        return Group(*parts, Text("Add --batch-size to see which rows each host reads.", "dim"))
    return Group(*parts, *_rows(plan, plan.reading))


def _facts(plan: Plan) -> Iterator[list[str]]:
    shape, hardware = plan.job.spec.shape, plan.hardware
    processes = shape.processes_per_host
    each = f", each with {processes} processes" if processes > 1 else ""
    if sizes := size_words(plan):
        yield ["Sizes", sizes]
    one = "an island" if shape.islands else "a slice"
    per_slice = f", {shape.hosts_per_slice:,} to {one}" * (shape.slices > 1)
    yield ["Hosts", f"{shape.hosts:,}{per_slice}{each}"]
    if tpu := shape.tpu:
        sides = zip("xyz", plan.layout.wraps, strict=False)
        wrapping = ", ".join(name for name, wraps in sides if wraps)
        links = f"wraps around in {wrapping}" if wrapping else "does not wrap around"
        yield ["Chips", f"{hardware.chips:,}; a slice is {topology_text(tpu.topology)} and {links}"]
    yield ["Devices", f"{shape.devices:,}, {shape.devices_per_host} to a host"]
    if hardware.chips and hardware.gib_per_chip:
        total = hardware.chips * hardware.gib_per_chip
        each_device = f"{total // shape.devices} GiB to a device"
        yield ["Memory", f"{total:,} GiB of HBM, {each_device}"]
    yield ["Nodes", _pools(plan)]


def _sizes(plan: Plan) -> Iterator[RenderableType]:
    shape = plan.job.spec.shape
    if shape.elastic and not shape.islands:
        sizes = (i if i is None else shape.sizes[i] for i in _some(len(shape.sizes), _MOST_SIZES))
        rows = [[f"{size:,}", mesh_words(shape, size)] if size else ["...", ""] for size in sizes]
        yield Text()
        yield _table(["Slices", "Mesh"], rows, numbers=range(1))
        yield Text(f"The rest of this plan is for all {shape.slices:,} slices.", "dim")


def _pools(plan: Plan) -> str:
    spec, pools = plan.job.spec, plan.hardware.pools
    if pools is None:
        return f"any with room for {count(spec.shape.hosts, 'pod')}"
    kind = pools.machine_type or f"with {spec.shape.devices_per_host} {spec.accelerator} each"
    words = [f"{count(pools.count, 'pool')} of {count(pools.nodes_each, 'node')}", kind]
    capacity = spec.capacity
    options = {
        f"topology {pools.topology}": pools.topology,
        "Spot": capacity.spot,
        "flex-start": capacity.flex_start,
        f"reservation {capacity.reservation}": capacity.reservation,
        f"placement policy {capacity.placement_policy}": capacity.placement_policy,
    }
    words += [text for text, given in options.items() if given]
    lacking = pools.needs_placement_policy and not capacity.placement_policy
    return ", ".join(words) + "\nGKE needs capacity.placementPolicy to make such a pool" * lacking


def _axes(plan: Plan) -> Iterator[RenderableType]:
    shape = plan.job.spec.shape
    head = ["Axis", "Size", "Slices", "Hosts"]
    rows = [[a.name, f"{a.size:,}", f"{a.slices:,}", f"{a.hosts:,}"] for a in plan.layout.axes]
    if shape.tpu:
        head += ["Link load", "A ring in a slice"]
        for row, axis in zip(rows, plan.layout.axes, strict=True):
            row += [str(axis.link_load), ring_words(axis)]
    yield _table(head, rows, numbers=range(1, 5))
    if shape.tpu:
        load = "Link load is the most flows on one link. It is a model; lower is better."
        between = " It leaves out the slower network between slices." * (shape.mesh_slices > 1)
        yield Text(load + between, "dim")
    if shape.mesh_slices > 1:
        yield Text()
        inside = [axis.name for axis in plan.layout.axes if axis.slices == 1]
        within = f"; inside a slice: {', '.join(inside)}" if inside else ""
        yield Text(f"Across slices: {', '.join(plan.crossing_axes)}{within}")
        for slice_id in _some(shape.slices, _MOST_SLICES):
            held = {} if slice_id is None else plan.layout.positions_of_slice(slice_id)
            words = ", ".join(f"{name} {span(positions)}" for name, positions in held.items())
            yield Text("..." if slice_id is None else f"Slice {slice_id} has {words}")


def _pipeline(plan: Plan, staging: Staging, width: int) -> Iterator[RenderableType]:
    rounds = f", in {staging.rounds:,} rounds" * (staging.rounds > 1)
    over = staging.axis or "the islands"
    yield Text(f"A pipeline of {count(staging.stages, 'stage')} over {over}{rounds}", "bold")
    tables = staging.timetables
    if rows := [[f"{t.microbatches:,}", f"{t.ticks:,}", f"{t.bubble:.1%}"] for t in tables]:
        yield _table(["Microbatches", "Ticks", "Bubble"], rows, numbers=range(3))
        yield Text("The bubble is the share of the ticks in which a stage is idle.", "dim")
    if len(tables) != 1:
        yield Text("Add --microbatches to see a timetable.", "dim")
    elif lines := timetable_lines(staging, width):
        yield from map(Text, ["", *lines])
        yield Text("Each number is a microbatch, and each column a tick.", "dim")
    elif staging.axis:
        yield Text("The timetable is too large to draw.", "dim")
    if plan.crossing_axes and staging.axis not in plan.crossing_axes:
        yield Text(
            f"The stages do not cross slices. For that, put {staging.axis} first in the mesh."
        )
    if plan.reading and staging.axis in plan.reading.axes:
        yield Text(
            f"Every stage needs all the rows, but {staging.axis} splits them below. Name the "
            "other axes in --batch-axes, and in the Loader's batch_axes."
        )


def _rows(plan: Plan, reading: Reading) -> Iterator[RenderableType]:
    shape = plan.job.spec.shape
    over = " x ".join(reading.axes) or "no axis"
    each = count(reading.rows_per_device, "row")
    yield Text(f"A batch of {reading.batch_size:,} over {over}: {each} to a device", "bold")
    if reading.padding:
        yield Text(f"{reading.padding[0].upper()}{reading.padding[1:]}.")
    for island in _some(shape.slices, _MOST_READERS) if shape.islands else ():
        has = "..." if island is None else f"Island {island} has rows {span(reading.parts[island])}"
        yield Text(has)
    who = "Process" if shape.processes_per_host > 1 else "Host"
    rows = [
        ["...", "", ""] if process is None else _reader_row(plan, plan.reader(process))
        for process in _some(shape.processes, _MOST_READERS)
    ]
    yield _table([who, "Reads", "Rows"], rows, numbers=range(1, 2))
    if reading.rows_read == reading.batch_size:
        yield Text("Each row is read once.")
    else:
        times = f"{round(reading.rows_read / reading.batch_size, 2):g} times"
        times += " on average" * bool(reading.rows_read % reading.batch_size)
        yield Text(f"Each row is read {times}: once by each {who.lower()} that holds it.")
    if shape.multi_host_tpu:
        yield Text(
            "A TPU host's rows follow from where its chips are. Any pod of the slice may land "
            "there, so a pod's number says nothing of its rows.",
            "dim",
        )


def _reader_row(plan: Plan, reader: Reader) -> list[str]:
    shape = plan.job.spec.shape
    if reader.pod:
        name = reader.pod + f" #{reader.process_in_host}" * (shape.processes_per_host > 1)
    else:
        sides = zip("xyz", reader.corner or (), plan.layout.host_sides, strict=False)
        chips = ", ".join(f"{way} {span(range(at, at + side))}" for way, at, side in sides)
        name = f"{slice_noun(shape)} {reader.slice}, " * (shape.slices > 1) + chips
    runs = [span(run) for run in reader.rows[:_MOST_RUNS]]
    more = len(reader.rows) - len(runs)
    total = sum(run.stop - run.start for run in reader.rows)
    return [name, f"{total:,}", ", ".join(runs) + f" and {count(more, 'more run')}" * (more > 0)]


def _some(number: int, most: int) -> list[int | None]:
    """All of these indices, or else the first few, None for a gap, and the last."""
    return [*range(number)] if number <= most else [*range(most // 2), None, number - 1]


def _table(head: list[str] | None, rows: list[list[str]], numbers: range = range(0)) -> Table:
    table = Table(box=None, show_header=head is not None, pad_edge=False)
    for index in range(len(rows[0])):
        title = Text(head[index] if head else "")
        table.add_column(title, justify="right" if index in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table
