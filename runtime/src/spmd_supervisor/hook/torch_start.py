"""Notices the process that turns on PyTorch/XLA's SPMD mode, with or without `spmd`.

It is the trainer, and must not train a separate copy on each CPU host. Local hosts are joined by
`spmd.bridge`, and any others are refused.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from ..joining import cpu, seats

_BRIDGE_VARIABLE = "SPMD_BRIDGE"


def loaded(torch_xla: Any) -> None:
    """With XLA_USE_SPMD, a script may open its devices before it calls anything that we watch."""
    if torch_xla.runtime.is_spmd() and not seats.TRAINING.is_an_ancestors():
        _offer_the_bridge()


def _offer_the_bridge() -> None:
    if _BRIDGE_VARIABLE in os.environ:
        importlib.import_module("spmd.bridge.start").offer(sys.modules["torch_xla"])


def watch(runtime: Any, on_training: Callable[[], None]) -> None:
    def notice(name: str, uses_spmd: Callable[[], bool]) -> None:
        original = getattr(runtime, name)

        @functools.wraps(original)
        def noticed(*args: object, **kwargs: object) -> object:
            if uses_spmd() and not seats.TRAINING.is_an_ancestors():
                on_training()
                _offer_the_bridge()
                if (processes := int(os.environ.get("SPMD_NUM_PROCESSES", "1"))) > 1:
                    cpu.refuse_torch_copies(processes, runtime.device_type())
            return original(*args, **kwargs)

        setattr(runtime, name, noticed)

    if hasattr(runtime, "use_spmd"):
        notice("use_spmd", lambda: True)
        # Every Mesh calls this, also where XLA_USE_SPMD stands in for the call above.
        notice("global_runtime_device_count", runtime.is_spmd)
