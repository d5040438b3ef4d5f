"""Makes a bare `jax.distributed.initialize()` work.

JAX reads the coordinator's address from a variable, but not the process count or id. It looks for
those with cluster detectors, which want API rights or ask a cloud metadata address.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType

_JOINED_VARIABLE = "SPMD_JOINED_PID"
_LOOPBACK = ("127.0.0.1", "localhost")


def wrap(distributed: ModuleType, on_joined: Callable[[], None]) -> None:
    import inspect  # JAX has paid for this import by now.

    original = distributed.initialize
    signature = inspect.signature(original)

    @functools.wraps(original)
    def initialize(*args: object, **kwargs: object) -> None:
        # A spawned loader worker runs the script's top level again, with its parent's id.
        if os.environ.get(_JOINED_VARIABLE, str(os.getpid())) != str(os.getpid()):
            os.environ["JAX_PLATFORMS"] = "cpu"
            sys.modules["jax"].config.update("jax_platforms", "cpu")
            return
        if getattr(distributed, "is_initialized", bool)():
            return
        given = signature.bind(*args, **kwargs).arguments
        arguments = _fill({name: value for name, value in given.items() if value is not None})
        original(**{name: arguments[name] for name in arguments if name in signature.parameters})
        os.environ[_JOINED_VARIABLE] = str(os.getpid())
        on_joined()

    distributed.initialize = initialize  # type: ignore[attr-defined]


def _fill(given: dict[str, object]) -> dict[str, object]:
    arguments = {
        "coordinator_address": os.environ["JAX_COORDINATOR_ADDRESS"],
        "num_processes": int(os.environ["JAX_NUM_PROCESSES"]),
        "process_id": int(os.environ["JAX_PROCESS_ID"]),
        "cluster_detection_method": "deactivate",
        **given,
    }
    address = str(arguments["coordinator_address"])
    if address.rpartition(":")[0] in _LOOPBACK:
        # Left alone, the coordinator listens on every interface, and Gloo on the machine's name.
        arguments.setdefault("coordinator_bind_address", address)
        _keep_gloo_on_loopback()
    return arguments


def _keep_gloo_on_loopback() -> None:
    jaxlib = sys.modules.get("jaxlib._jax")
    make = getattr(jaxlib, "make_gloo_tcp_collectives", None)
    if make is not None:
        on_loopback = functools.partial(make, hostname=_LOOPBACK[0])
        jaxlib.make_gloo_tcp_collectives = on_loopback  # type: ignore[union-attr]
