"""A plan is what the job will do: it is held against `make_mesh` and JAX's shardings."""

import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks.layout import axes_of, shapes_of
from spmd.jax import make_mesh
from spmd.layout.links import link_loads
from spmd.layout.tpus import wraparound
from spmdjob.planning.plan import plan_job
from tests.jobs import job, mesh
from tests.tpu import devices_of


def place(device):
    return device.slice_index, *device.coords, device.core_on_chip


def assert_agrees(planned, devices, batch_axes):
    shape = planned.spec.shape
    real = make_mesh(shape.mesh, devices=devices)
    batch_size = 3 * len(devices)
    plan = plan_job(planned, batch_size, batch_axes)
    layout = plan.layout

    places = np.reshape([place(device) for device in real.devices.flat], (*real.devices.shape, 5))
    slices, in_slice = np.divmod(layout.mesh.ids, len(layout.coords))
    assert np.array_equal(slices, places[..., 0])
    assert np.array_equal(layout.coords[in_slice], places[..., 1:])

    first = places[tuple(slice(axis.size // axis.slices) for axis in layout.axes)]
    loads = link_loads(first[..., 1:4], devices[0].device_kind)
    assert tuple(axis.link_load for axis in layout.axes) == loads
    assert layout.wraps == wraparound(devices[0].device_kind, shape.tpu.topology)
    for position in np.ndindex(first.shape[:-1]):
        _, *spot, core = first[position].tolist()
        drawn = (layout.seats(axis, tuple(spot))[core].position for axis in range(len(position)))
        assert tuple(drawn) == position

    sharding = NamedSharding(real, PartitionSpec(batch_axes or real.axis_names[0]))
    corners, rows = {}, {}
    for device, (index,) in sharding.devices_indices_map((batch_size,)).items():
        corners.setdefault(device.process_index, []).append(place(device)[:4])
        rows.setdefault(device.process_index, set()).update(range(batch_size)[index])
    readers = map(plan.reader, range(shape.processes))
    assert {
        (reader.slice, *reader.corner, 0)[:4]: {row for run in reader.rows for row in run}
        for reader in readers
    } == {min(corners[process]): held for process, held in rows.items()}
    assert plan.reading.rows_read == sum(map(len, rows.values()))


@pytest.mark.parametrize(
    ("name", "slices"),
    [
        *((name, 1) for name in ("v3-8", "v3-32", "v4-8", "v5e-1", "v5e-8", "v5e-32", "v5p-128")),
        *(("tpu7x-2", 1), ("tpu7x-32", 1), ("v4-16", 3), ("v6e-16", 2), ("tpu7x-16", 2)),
    ],
)
def test_every_mesh_of_up_to_three_axes_is_planned_as_make_mesh_builds_it(name, slices):
    devices = devices_of(name, slices=slices)
    for number, sizes in enumerate(shapes_of(len(devices))):
        axes = axes_of(sizes)
        batch_axes = [None, tuple(axes)[:2], tuple(axes)[::-2]][number % 3]
        assert_agrees(job(accelerator=name, slices=slices, mesh=mesh(**axes)), devices, batch_axes)

    memory = plan_job(job(accelerator=name, slices=slices), None, None).hardware
    nominal = sum(device.memory_bytes for device in devices)
    assert nominal == memory.chips * memory.gib_per_chip * 2**30


@pytest.mark.parametrize(
    ("name", "options", "axes"),
    [
        ("v6e-256", {"slices": 2}, mesh(data=2, fsdp=-1, tensor=4)),
        ("v5e-128", {}, mesh(data=-1, tensor=16)),
        ("v4-256", {"topology": "8x4x4"}, mesh(data=-1, one=1, tensor=8)),
        ("v5p-384", {}, mesh(data=-1, tensor=6)),
        ("v4-16", {"slices": 4}, mesh(data=4, stage=(-1, 4))),
        ("tpu7x-2048", {}, mesh(data=-1, fsdp=32, tensor=8)),
    ],
)
def test_so_are_larger_and_odder_ones(name, options, axes):
    planned = job(accelerator=name, mesh=axes, **options)
    assert_agrees(planned, devices_of(name, **options), None)
