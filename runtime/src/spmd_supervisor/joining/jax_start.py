"""The one way to call `jax.distributed.initialize`, and to make a script's own calls harmless."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType

from .seats import Seat

_LOOPBACK = ("127.0.0.1", "localhost")


def is_loopback(address: str) -> bool:
    return address.rpartition(":")[0] in _LOOPBACK


def fill(
    coordinator: str, processes: int, process_id: int, chosen: Mapping[str, object]
) -> dict[str, object]:
    """The arguments for a place in a job. What the caller has `chosen` wins, unless it is None."""
    arguments = {
        "coordinator_address": coordinator,
        "num_processes": processes,
        "process_id": process_id,
        # JAX's detectors want API rights, or ask the cloud's metadata server even when told not to.
        "cluster_detection_method": "deactivate",
        **{name: value for name, value in chosen.items() if value is not None},
    }
    if is_loopback(address := str(arguments["coordinator_address"])):
        # Left alone, the coordinator listens on every interface.
        arguments.setdefault("coordinator_bind_address", address)
    return arguments


def join(initialize: Callable[..., None], arguments: Mapping[str, object]) -> None:
    """Leaves out the arguments that this release of JAX lacks."""
    import inspect  # JAX has paid for this import, and other processes should not.

    if is_loopback(str(arguments["coordinator_address"])):
        _keep_gloo_on_loopback()
    known = inspect.signature(initialize).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    initialize(**{name: value for name, value in arguments.items() if takes_any or name in known})


def intercept(
    distributed: ModuleType, start: Callable[..., None], seat: Seat | None = None
) -> None:
    """Make `distributed.initialize` safe to repeat, and to call in a child of `seat`'s holder.

    Any other call becomes `start(original, *args, **kwargs)`.
    """
    original = distributed.initialize

    @functools.wraps(original)
    def initialize(*args: object, **kwargs: object) -> None:
        if seat is not None and seat.is_an_ancestors():
            keep_children_on_cpu()
            sys.modules["jax"].config.update("jax_platforms", "cpu")
        elif not getattr(distributed, "is_initialized", bool)():
            start(original, *args, **kwargs)

    distributed.initialize = initialize  # type: ignore[attr-defined]


def keep_children_on_cpu() -> None:
    """Such as a loader's workers, which must not claim the accelerator.

    JAX read the variable when it was imported, so this process is not affected.
    """
    os.environ["JAX_PLATFORMS"] = "cpu"


def _keep_gloo_on_loopback() -> None:
    """Gloo otherwise listens at whatever the host's name resolves to, or fails if nothing."""
    jaxlib = sys.modules.get("jaxlib._jax")
    make = getattr(jaxlib, "make_gloo_tcp_collectives", None)
    if make is not None:
        on_loopback = functools.partial(make, hostname=_LOOPBACK[0])
        jaxlib.make_gloo_tcp_collectives = on_loopback  # type: ignore[union-attr]
