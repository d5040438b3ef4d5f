"""The one way to call `jax.distributed.initialize`, and to make a script's own calls harmless."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from . import jax_private, meeting, proxies
from .seats import Seat

NO_DETECTION = "deactivate"
_LOOPBACK = ("127.0.0.1", "localhost")

Initialize = Callable[..., None]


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
        "cluster_detection_method": NO_DETECTION,
        **{name: value for name, value in chosen.items() if value is not None},
    }
    if is_loopback(address := str(arguments["coordinator_address"])):
        # Left alone, the coordinator listens on every interface.
        arguments.setdefault("coordinator_bind_address", address)
    return arguments


def join(initialize: Initialize, arguments: Mapping[str, Any]) -> None:
    """With no proxy between the hosts, time for a late one, and only what this JAX understands."""
    import inspect  # JAX has paid for these imports, and other processes should not.

    from . import addresses

    arguments = {"initialization_timeout": meeting.seconds(os.environ), **arguments}
    jax_private.lengthen_other_waits(int(arguments["initialization_timeout"]))
    coordinator = arguments.get("coordinator_address") or ""
    os.environ.update(proxies.exemptions(os.environ, coordinator))
    if is_loopback(coordinator) and "coordinator_bind_address" in arguments:
        jax_private.keep_gloo_at(_LOOPBACK[0])
    elif number := addresses.for_gloo(os.environ):
        jax_private.keep_gloo_at(number)

    known = inspect.signature(initialize).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    given = {name: value for name, value in arguments.items() if takes_any or name in known}
    undetected = arguments.get("cluster_detection_method") == NO_DETECTION
    if undetected and not jax_private.knows_deactivate():
        given.pop("cluster_detection_method", None)
        with jax_private.without_detectors():
            initialize(**given)
    else:
        initialize(**given)


def intercept(
    distributed: ModuleType,
    start: Callable[[Initialize, dict[str, Any]], None],
    seat: Seat | None = None,
) -> None:
    """Make `distributed.initialize` safe to repeat, and to call in a child of `seat`'s holder.

    Any other call becomes `start(original, chosen)`, with the arguments that are not None.
    """
    original = distributed.initialize

    @functools.wraps(original)
    def initialize(*args: object, **kwargs: object) -> None:
        chosen = _by_name(original, args, kwargs)
        if seat is not None and seat.is_an_ancestors():
            stay_on_cpu()
        elif (processes := jax_private.joined_processes()) is None:
            start(original, chosen)
        elif processes and chosen.get("num_processes", processes) != processes:
            raise RuntimeError(
                f"jax.distributed.initialize() asks for {chosen['num_processes']} processes, but "
                f"this process has already joined a job of {processes}; leave num_processes out, "
                "or start as many processes as it says"
            )

    distributed.initialize = initialize  # type: ignore[attr-defined]


def keep_children_on_cpu() -> None:
    """Such as a loader's workers, which must not claim the accelerator.

    JAX read the variable when it was imported, so this process is not affected.
    """
    os.environ["JAX_PLATFORMS"] = "cpu"


def stay_on_cpu() -> None:
    keep_children_on_cpu()
    sys.modules["jax"].config.update("jax_platforms", "cpu")


def _by_name(
    function: Initialize, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    import inspect

    signature = inspect.signature(function)
    signature.bind(*args, **kwargs)  # For its TypeError.
    named = {**dict(zip(signature.parameters, args)), **kwargs}
    return {name: value for name, value in named.items() if value is not None}
