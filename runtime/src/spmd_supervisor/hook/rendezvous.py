"""Makes a bare `jax.distributed.initialize()` work.

JAX reads the coordinator's address from a variable, but not the process count or id. It looks for
those with cluster detectors, which want API rights or ask a cloud metadata address.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable
from types import ModuleType

_JOINED_VARIABLE = "SPMD_JOINED_PID"
_LISTENER_SECONDS = 10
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
        if arguments["process_id"] != 0:
            _await_listener(str(arguments["coordinator_address"]))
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


def _keep_gloo_on_loopback() -> None:
    jaxlib = sys.modules.get("jaxlib._jax")
    make = getattr(jaxlib, "make_gloo_tcp_collectives", None)
    if make is not None:
        on_loopback = functools.partial(make, hostname=_LOOPBACK[0])
        jaxlib.make_gloo_tcp_collectives = on_loopback  # type: ignore[union-attr]
