"""Makes a bare `jax.distributed.initialize()` work.

JAX reads the coordinator's address from a variable, but not the process count or id. It looks for
those with cluster detectors, which want API rights or ask a cloud metadata address.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..joining import jax_start, meeting, seats


def wrap(distributed: ModuleType, on_joined: Callable[[], None]) -> None:
    def start(initialize: jax_start.Initialize, chosen: dict[str, Any]) -> None:
        arguments = jax_start.fill(
            _coordinator(),
            int(_variable("JAX_NUM_PROCESSES", "SPMD_NUM_PROCESSES")),
            int(_variable("JAX_PROCESS_ID", "SPMD_PROCESS_ID")),
            chosen,
        )
        if arguments["process_id"] != 0:
            meeting.await_listener(str(arguments["coordinator_address"]))
        jax_start.join(initialize, arguments)
        seats.IN_SUPERVISED_JAX.take()
        on_joined()

    jax_start.intercept(distributed, start, seats.IN_SUPERVISED_JAX)


def _coordinator() -> str:
    """For xpk's scripts the variable holds only a host, which JAX itself cannot take."""
    address = _variable("JAX_COORDINATOR_ADDRESS", "SPMD_COORDINATOR")
    if ":" in address.rpartition("]")[2]:
        return address
    return f"{address}:{_variable('JAX_COORDINATOR_PORT', 'SPMD_COORDINATOR_PORT')}"


def _variable(name: str, ours: str) -> str:
    """A script that passes its own arguments may have removed JAX's variables."""
    return os.environ.get(name) or os.environ[ours]
