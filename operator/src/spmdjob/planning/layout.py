"""The mesh that `make_mesh` will build, on a description of the job's devices.

A slice is a box of *cells*. On a TPU a cell is a chip, with one device or two. Otherwise it is a
device, and each row of the box is a host. A *ring* is the devices that differ only in their
position on one axis. All slices are laid out alike, so the first stands for the rest.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from spmd.layout.axes import Axis, fit_axes
from spmd.layout.devices import computed_devices
from spmd.layout.links import link_loads
from spmd.layout.mesh import Place, lay_out
from spmd.layout.tpus import wraparound
from spmd.rows.shares import MeshMap
from spmdjob.api.shape import Shape
from spmdjob.errors import Invalid

# More than any TPU job can have.
_MAX_DEVICES = 2**20

Spot = tuple[int, int, int]


@dataclass(frozen=True)
class AxisPlan:
    name: str
    size: int
    slices: int
    # The most that any of its rings touches.
    hosts: int
    # The rest is for TPUs, and about a ring's part in one slice. On each side of the slice it takes
    # `chips` chips, `strides` apart.
    link_load: int | None = None
    chips: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Seat:
    """A device's place on one axis."""

    # A ring is known by its first device, so the first ring is 0.
    ring: int
    position: int


class Layout:
    def __init__(self, shape: Shape) -> None:
        if shape.devices > _MAX_DEVICES:
            raise Invalid(
                f"the job has {shape.devices} devices, and a plan can hold {_MAX_DEVICES}; "
                "lower hosts, slices or devicesPerHost"
            )
        self._shape = shape
        # `coords` has each device of a slice, host by host: its cell's x, y and z, and its number
        # in the cell.
        self.sides, self.host_sides, self.coords = _cells(shape)
        self._per_slice = shape.devices // shape.slices
        self._per_cell = self._per_slice // math.prod(self.sides)
        self._device_at = np.empty((*self.sides, self._per_cell), np.int64)
        self._device_at[tuple(self.coords.T)] = np.arange(self._per_slice)

        self._fitted = fit_axes(shape.mesh, shape.devices, shape.slices)
        self._slice_mesh = self._lay_out_a_slice()
        self._in_slice = np.argsort(self._slice_mesh, axis=None)
        self.mesh = self._lay_out_the_job()
        self.axes = self._describe_axes()

    @property
    def wraps(self) -> tuple[bool, ...]:
        """Which of a TPU slice's sides close into a ring."""
        tpu = self._shape.tpu
        return wraparound(tpu.generation.kind, tpu.topology) if tpu else ()

    def seats(self, axis: int, spot: Spot) -> list[Seat]:
        """Of the devices in one cell of the first slice."""
        sizes = self._slice_mesh.shape
        inner = math.prod(sizes[axis + 1 :])
        seats = []
        for index in self._in_slice[self._device_at[spot]].tolist():
            position = index // inner % sizes[axis]
            seats.append(Seat(int(self._slice_mesh.flat[index - position * inner]), position))
        return seats

    def are_neighbours(self, axis: int, one: Spot, other: Spot) -> bool:
        """Whether a ring passes straight from one cell to the other."""
        size = self._fitted[axis].size
        return any(
            a.ring == b.ring and (a.position - b.position) % size in (1, size - 1)
            for a in self.seats(axis, one)
            for b in self.seats(axis, other)
        )

    def first_ring(self, axis: int) -> list[Spot]:
        ring = _rings(self._slice_mesh, axis)[0]
        return [(x, y, z) for x, y, z, _ in self.coords[ring].tolist()]

    def positions_of_slice(self, slice_id: int) -> dict[str, range]:
        """On each axis that spans slices."""
        found = np.nonzero(self.mesh.ids // self._per_slice == slice_id)
        return {
            axis.name: range(along.min(), along.max() + 1)
            for axis, along in zip(self._fitted, found, strict=True)
            if axis.slices > 1
        }

    def corner_of_host(self, host: int) -> tuple[int, ...] | None:
        """The lowest chip of a TPU slice's host. Hosts count along x, then y, then z."""
        if self._shape.tpu is None:
            return None
        corner = self.coords[host * self._shape.devices_per_host].tolist()
        return tuple(corner[: len(self._shape.tpu.topology)])

    @property
    def _per_process(self) -> int:
        return self._shape.devices // self._shape.processes

    def _lay_out_a_slice(self) -> NDArray[np.int64]:
        tpu = self._shape.tpu
        places = [Place(0, device // self._per_process) for device in range(self._per_slice)]
        if tpu:
            places = [
                place._replace(kind=tpu.generation.kind, coords=tuple(coords))
                for place, coords in zip(places, self.coords.tolist(), strict=True)
            ]
        return lay_out(places, [Axis(axis.name, axis.size_in_slice) for axis in self._fitted])

    def _lay_out_the_job(self) -> MeshMap:
        """With one search for all the slices, which is why a place need only say its slice."""
        shape = self._shape
        places = [p for i in range(shape.slices) for p in [Place(i, 0)] * self._per_slice]
        ids = lay_out(places, shape.mesh, lambda members, _: members[0] + self._slice_mesh)
        return MeshMap(tuple(axis.name for axis in self._fitted), ids, ids // self._per_process)

    def _describe_axes(self) -> list[AxisPlan]:
        tpu, plans = self._shape.tpu, []
        for index, axis in enumerate(self._fitted):
            hosts = _rings(self.mesh.ids, index) // self._shape.devices_per_host
            plans.append(AxisPlan(axis.name, axis.size, axis.slices, int(distinct(hosts).max())))
        if tpu is None:
            return plans
        loads = link_loads(self.coords[self._slice_mesh][..., :3], tpu.generation.kind)
        for index, (plan, load) in enumerate(zip(plans, loads, strict=True)):
            sides = np.transpose(self.first_ring(index))[: len(tpu.topology)]
            taken = [np.unique(side).tolist() for side in sides]
            strides = tuple(side[1] - side[0] if side[1:] else 1 for side in taken)
            plans[index] = replace(
                plan, link_load=load, chips=tuple(map(len, taken)), strides=strides
            )
        return plans


def distinct(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """How many different values each row has."""
    counts: NDArray[np.int64] = 1 + np.count_nonzero(np.diff(np.sort(rows)), axis=1)
    return counts


def _rings(mesh: NDArray[np.int64], axis: int) -> NDArray[np.int64]:
    return np.moveaxis(mesh, axis, -1).reshape(-1, mesh.shape[axis])


def _cells(shape: Shape) -> tuple[Spot, Spot, NDArray[np.int64]]:
    """The box of a slice's cells, that of a host's, and `Layout.coords`."""
    if tpu := shape.tpu:
        coords = [(*device.coords, device.core_on_chip) for device in computed_devices(tpu)]
        return tpu.sides, tpu.host_sides, np.array(coords)
    wide, hosts = shape.devices_per_host, shape.hosts_per_slice
    y, x = np.divmod(np.arange(wide * hosts), wide)
    return (wide, hosts, 1), (wide, 1, 1), np.column_stack([x, y, 0 * x, 0 * x])
