"""Keeps a PyTorch/XLA script from training a separate copy on each of several CPU hosts.

torch_xla's CPU runtime joins no other process, and says nothing about it. `spmd.torch` refuses
this too; here it is refused for scripts that do not use `spmd`.
"""

from __future__ import annotations

import functools
import os
from typing import Any


def guard(runtime: Any) -> None:
    processes = int(os.environ.get("SPMD_NUM_PROCESSES", "1"))

    def refuse_if(name: str, uses_spmd: Any) -> None:
        original = getattr(runtime, name)

        @functools.wraps(original)
        def guarded(*args: object, **kwargs: object) -> object:
            if runtime.device_type() == "CPU" and uses_spmd():
                raise RuntimeError(
                    f"each of the job's {processes} processes would train alone, since PyTorch/XLA "
                    "cannot join them on the CPU; add --one-process to `spmdjob run --local`, or "
                    "on a cluster use `hosts: 1`"
                )
            return original(*args, **kwargs)

        setattr(runtime, name, guarded)

    if processes > 1 and hasattr(runtime, "use_spmd"):
        refuse_if("use_spmd", lambda: True)
        # Every Mesh calls this, also where XLA_USE_SPMD stands in for the call above.
        refuse_if("global_runtime_device_count", runtime.is_spmd)
