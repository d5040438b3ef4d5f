"""A plan, for scripts. Unlike the text, it leaves no host out."""

from dataclasses import asdict
from typing import Any

from pydantic.alias_generators import to_camel

from spmdjob.api.base import Json
from spmdjob.planning.plan import Plan, Reader


def plan_json(plan: Plan) -> Json:
    shape, hardware = plan.job.spec.shape, plan.hardware
    found = {
        "name": plan.job.name,
        "accelerator": plan.job.spec.accelerator,
        "slices": shape.slices,
        "islands": shape.islands,
        "sizes": shape.sizes,
        "skippedSizes": plan.skipped_sizes,
        "hosts": shape.hosts,
        "processes": shape.processes,
        "devices": shape.devices,
        "chips": hardware.chips,
        "memoryPerChipGiB": hardware.gib_per_chip,
        "topology": shape.tpu.topology if shape.tpu else None,
        "wraparound": plan.layout.wraps or None,
        "nodePools": _fields(hardware.pools) if hardware.pools else None,
        "mesh": [_fields(axis) for axis in plan.layout.axes],
        "crossingAxes": plan.crossing_axes,
        "pipeline": None,
        "batch": None,
    }
    if staging := plan.staging:
        found["pipeline"] = _fields(staging) | {
            "timetables": [
                {"microbatches": table.microbatches, "ticks": table.ticks, "bubble": table.bubble}
                for table in staging.timetables
            ]
        }
    if reading := plan.reading:
        found["batch"] = {
            "size": reading.batch_size,
            "axes": reading.axes,
            "rowsPerDevice": reading.rows_per_device,
            "rowsRead": reading.rows_read,
            "padding": reading.padding or None,
            "islandRows": [[p.start, p.stop] for p in reading.parts] if shape.islands else None,
            "readers": [_reader(plan.reader(process)) for process in range(shape.processes)],
        }
    return found


def _reader(reader: Reader) -> Json:
    named = {to_camel(name): value for name, value in vars(reader).items()}
    return named | {"rows": [[run.start, run.stop] for run in reader.rows]}


def _fields(record: Any) -> Json:
    return {to_camel(name): value for name, value in asdict(record).items()}
