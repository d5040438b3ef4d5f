"""Joining the other processes of the job."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import jax

from spmd.jax import _internals
from spmd.peers.rendezvous import Rendezvous, find_rendezvous
from spmd_supervisor.joining import cpu, jax_start, uncaught

_done = False


def init() -> None:
    """Join the job's other processes, if there are any. Call it before anything else uses JAX.

    It is safe to repeat, and to use before or after `jax.distributed.initialize()`.
    """
    global _done
    if _done:
        return
    cpu.give_devices_enough_threads(os.environ, jax.config.values["jax_num_cpu_devices"])
    if not jax.distributed.is_initialized():
        rendezvous = find_rendezvous(os.environ, on_tpu=_internals.will_use_tpu())
        if rendezvous is not None and not rendezvous.seat.is_an_ancestors():
            _join(rendezvous)
    if jax.distributed.is_initialized():
        _internals.joined_rendezvous().seat.take()
        jax_start.keep_children_on_cpu()
        uncaught.exit_at_once()
    jax_start.intercept(jax.distributed, _start_if_it_names_a_job)
    _done = True


def _join(rendezvous: Rendezvous) -> None:
    if _internals.backend_has_started():
        raise RuntimeError(
            f"this is one of {rendezvous.processes} processes, but JAX has already started alone: "
            "something made an array or listed the devices, perhaps during an import. "
            "Call spmd.jax.init() before that"
        )
    chosen = {
        "local_device_ids": rendezvous.local_devices,
        "coordinator_bind_address": os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or None,
    }
    arguments = jax_start.fill(
        rendezvous.coordinator, rendezvous.processes, rendezvous.process_id, chosen
    )
    # By its public name, since that is how a supervisor's hook of any release learns of it.
    jax_start.join(jax.distributed.initialize, arguments)


def _start_if_it_names_a_job(initialize: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """JAX raises on a bare call in a process that is alone."""
    if args or kwargs.get("coordinator_address"):
        initialize(*args, **kwargs)
