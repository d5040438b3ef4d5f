"""The `run` orders of a slice of 2,240 hosts whose pods were all replaced, against a small one."""

import time

from benchmarks.scale.table import row
from spmd_supervisor import wire
from spmdjob.gang.actions import actions_for
from tests.unit.gang import Gang

_LARGEST, _SMALLER = "v5p-17920", "v5p-2048"
_RUNS = 9


def measure() -> None:
    (few, small), (many, large) = _per_host(_SMALLER), _per_host(_LARGEST)
    for (what, unit), value in large.items():
        measure = f"One slice of {many:,} hosts, all replaced: {what}"
        row(measure, value, unit, small[what, unit], f"at {few} hosts", "1")


def _per_host(accelerator: str) -> tuple[int, dict[tuple[str, str], float]]:
    gang = Gang(accelerator=accelerator, slices=1)
    gang.hosts.clear()
    gang.start()
    seconds = []
    for _ in range(_RUNS):
        began = time.process_time()
        actions = actions_for(gang.job, gang.status, gang.world)
        lines = [wire.encode(actions.order_for(host)) for host in gang.ids]
        seconds.append(time.process_time() - began)
    hosts = len(gang.ids)
    return hosts, {
        ("size of a host's order", "bytes"): sum(map(len, lines)) / hosts,
        ("CPU for a host's order", "µs"): 1e6 * min(seconds) / hosts,
    }
