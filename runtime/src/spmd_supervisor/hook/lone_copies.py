"""Keeps a PyTorch/XLA script without `spmd` from training a separate copy on each CPU host."""

from __future__ import annotations

import functools
import os
from typing import Any

from ..joining import cpu


def guard(runtime: Any) -> None:
    processes = int(os.environ.get("SPMD_NUM_PROCESSES", "1"))

    def refuse_if(name: str, uses_spmd: Any) -> None:
        original = getattr(runtime, name)

        @functools.wraps(original)
        def guarded(*args: object, **kwargs: object) -> object:
            if uses_spmd():
                cpu.refuse_torch_copies(processes, runtime.device_type())
            return original(*args, **kwargs)

        setattr(runtime, name, guarded)

    if processes > 1 and hasattr(runtime, "use_spmd"):
        refuse_if("use_spmd", lambda: True)
        # Every Mesh calls this, also where XLA_USE_SPMD stands in for the call above.
        refuse_if("global_runtime_device_count", runtime.is_spmd)
