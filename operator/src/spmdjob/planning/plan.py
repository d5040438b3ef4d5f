"""A job's plan as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.errors import Invalid
from spmdjob.planning.hardware import Hardware, hardware_for
from spmdjob.planning.layout import Layout
from spmdjob.planning.reading import Reading
from spmdjob.planning.staging import Asked, Staging, staging_of


@dataclass(frozen=True)
class Reader:
    """A process, and the rows that it reads."""

    slice: int
    # A TPU host is known by its lowest chip, since any of its slice's pods may land on it.
    corner: tuple[int, ...] | None
    pod: str | None
    process_in_host: int
    rows: list[range]


@dataclass(frozen=True)
class Plan:
    job: SPMDJob
    hardware: Hardware
    # With islands, of one of them.
    layout: Layout
    reading: Reading | None
    staging: Staging | None

    @property
    def crossing_axes(self) -> list[str]:
        """Those whose collectives use the network between slices."""
        return [axis.name for axis in self.layout.axes if axis.slices > 1]

    @property
    def skipped_sizes(self) -> list[int]:
        """The numbers of slices that the manifest allows, and the mesh cannot take."""
        shape = self.job.spec.shape
        return sorted(set(range(shape.min_slices or shape.slices, shape.slices)) - set(shape.sizes))

    def reader(self, process: int) -> Reader:
        shape = self.job.spec.shape
        host, in_host = divmod(process, shape.processes_per_host)
        host_id = HostId(*divmod(host, shape.hosts_per_slice))
        return Reader(
            host_id.slice,
            self.layout.corner_of_host(host_id.host),
            None if shape.multi_host_tpu else host_id.name(self.job.name),
            in_host,
            self.reading.rows(process) if self.reading else [],
        )


def plan_job(
    job: SPMDJob,
    batch_size: int | None,
    batch_axes: Sequence[str] | None,
    pipeline: Asked | None = None,
) -> Plan:
    if batch_size is None and batch_axes is not None:
        raise Invalid("batch axes are given, but no batch size; add --batch-size")
    shape = job.spec.shape
    layout = Layout(replace(shape, slices=shape.mesh_slices, min_slices=None))
    asked, reading = pipeline or Asked(), None
    if batch_size is not None:
        share = not asked.puts_stages_on_islands(shape)
        reading = Reading(shape, layout.mesh, batch_size, batch_axes, islands_share=share)
    return Plan(
        job, hardware_for(shape), layout, reading, staging_of(shape, layout, reading, asked)
    )
