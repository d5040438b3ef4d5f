"""Joining the other processes of the job."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

import jax

from spmd.exiting import exit_at_once_on_exceptions
from spmd.jax import _internals
from spmd.launch import Rendezvous, find_rendezvous
from spmd.seat import an_ancestor_has_joined, take_seat

_done = False


def init() -> None:
    """Join the job's other processes, if there are any. Call it before anything else uses JAX.

    It is safe to repeat, and to use before or after `jax.distributed.initialize()`.
    """
    global _done
    if _done:
        return
    _give_cpu_devices_enough_threads()
    if not jax.distributed.is_initialized():
        rendezvous = find_rendezvous(os.environ, on_tpu=_internals.will_use_tpu())
        if rendezvous is not None and not an_ancestor_has_joined(rendezvous):
            _join(rendezvous)
    if jax.distributed.is_initialized():
        _keep_children_out()
        exit_at_once_on_exceptions()
    _excuse_later_calls()
    _done = True


def _give_cpu_devices_enough_threads() -> None:
    """Virtual CPU devices deadlock in a loop that reads no result, unless each has two threads.

    XLA makes one thread for each core or device. Steps that wait to be launched can take them all.
    """
    devices = jax.config.values["jax_num_cpu_devices"]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if devices > 1 and cores < 2 * devices:
        os.environ.setdefault("PJRT_NPROC", str(2 * devices))


def _join(rendezvous: Rendezvous) -> None:
    if _internals.backend_has_started():
        raise RuntimeError(
            f"this is one of {rendezvous.processes} processes, but JAX has already started alone: "
            "something made an array or listed the devices, perhaps during an import. "
            "Call spmd.jax.init() before that"
        )
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
    if rendezvous.is_loopback:
        bind_address = bind_address or rendezvous.coordinator
        _internals.keep_cpu_collectives_on_loopback()
    jax.distributed.initialize(
        coordinator_address=rendezvous.coordinator,
        num_processes=rendezvous.processes,
        process_id=rendezvous.process_id,
        local_device_ids=rendezvous.local_devices,
        coordinator_bind_address=bind_address,
        # JAX's detectors ask the cloud's metadata server even when told not to.
        cluster_detection_method="deactivate",
    )


def _keep_children_out() -> None:
    take_seat(_internals.joined_rendezvous())
    # JAX read this when it was imported, so now it reaches only children, such as a loader's
    # workers. They must not claim the accelerator.
    os.environ["JAX_PLATFORMS"] = "cpu"


def _excuse_later_calls() -> None:
    """JAX raises on a second call, and on a bare call in a process that is alone."""
    initialize = jax.distributed.initialize

    @functools.wraps(initialize)
    def unless_settled(*args: Any, **kwargs: Any) -> None:
        names_a_job = args or kwargs.get("coordinator_address")
        if names_a_job and not jax.distributed.is_initialized():
            initialize(*args, **kwargs)

    jax.distributed.initialize = unless_settled
