"""Makes a bare `jax.distributed.initialize()` work.

JAX reads the coordinator's address from a variable, but not the process count or id. It looks for
those with cluster detectors, which want API rights or ask a cloud metadata address.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from types import ModuleType

from ..joining import jax_start, seats

_LISTENER_SECONDS = 10


def wrap(distributed: ModuleType, on_joined: Callable[[], None]) -> None:
    def start(initialize: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        import inspect  # JAX has paid for this import.

        arguments = jax_start.fill(
            os.environ["JAX_COORDINATOR_ADDRESS"],
            int(os.environ["JAX_NUM_PROCESSES"]),
            int(os.environ["JAX_PROCESS_ID"]),
            inspect.signature(initialize).bind(*args, **kwargs).arguments,
        )
        if arguments["process_id"] != 0:
            _await_listener(str(arguments["coordinator_address"]))
        jax_start.join(initialize, arguments)
        seats.IN_SUPERVISED_JAX.take()
        on_joined()

    jax_start.intercept(distributed, start, seats.IN_SUPERVISED_JAX)


def _await_listener(address: str) -> None:
    """All hosts start at once, so most dial too early, and gRPC then backs off for a second or
    more. Whatever is wrong for longer than this is left for JAX to report."""
    import socket

    host, _, port = address.rpartition(":")
    deadline, pause = time.monotonic() + _LISTENER_SECONDS, 0.02
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=1).close()
        except ConnectionRefusedError:
            time.sleep(pause)
            pause *= 1.1
        except (OSError, ValueError, OverflowError):
            return
        else:
            return
