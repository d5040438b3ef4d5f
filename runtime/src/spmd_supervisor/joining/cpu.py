"""What the frameworks need, and cannot do, when a job computes on the CPU."""

from __future__ import annotations

import os
import sys
from collections.abc import MutableMapping


def give_devices_enough_threads(env: MutableMapping[str, str], devices: int) -> None:
    """Virtual CPU devices deadlock in a loop that reads no result, unless each has two threads.

    XLA makes one thread for each core or device. Steps that wait to run can take them all.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if devices > 1 and cores < 2 * devices:
        env.setdefault("PJRT_NPROC", str(2 * devices))


def refuse_torch_copies(processes: int, device_type: str | None) -> None:
    """torch_xla's CPU runtime joins no other process, and says nothing about it."""
    if processes == 1 or device_type != "CPU":
        return
    raise RuntimeError(
        f"the job has {processes} processes, but PyTorch/XLA cannot join them on the CPU: each "
        "would train a copy of its own. On one machine, `spmdjob run --local` joins them; "
        "on several machines with CPUs, set `hosts: 1`, and make more of them islands. "
        "If these hosts have TPUs, install torch_xla[tpu] and set PJRT_DEVICE=TPU"
    )
