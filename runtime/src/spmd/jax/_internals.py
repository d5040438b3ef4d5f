"""Every import of JAX's private modules, so that a new JAX can break only this file."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax._src import cloud_tpu_init, distributed, xla_bridge
from jax._src.interpreters import pxla
from jax.experimental import multihost_utils

from spmd.loop.notice import SyncPoint
from spmd.peers.group import Peers, Rounds
from spmd.peers.rendezvous import Rendezvous

# One for the process, as JAX's client and its store are.
_ROUNDS = Rounds()


def backend_has_started() -> bool:
    return bool(xla_bridge.backends_are_initialized())


def has_tpu() -> bool:
    """Known without starting the backend, which must wait for the rendezvous."""
    return bool(cloud_tpu_init.running_in_cloud_tpu_vm)


def will_use_tpu() -> bool:
    return has_tpu() and "tpu" in (jax.config.values["jax_platforms"] or "tpu")


def joined_rendezvous() -> Rendezvous:
    state = distributed.global_state
    return Rendezvous(str(state.coordinator_address), state.num_processes, state.process_id)


def sync_point() -> SyncPoint | None:
    """None unless JAX's preemption service runs, and so catches SIGTERM."""
    if distributed.global_state.preemption_sync_manager is None:
        return None
    return multihost_utils.reached_preemption_sync_point


def maker_of_arrays_like(first: jax.Array, devices: list[Any]) -> Callable[[list[Any]], Any]:
    """The public constructors' last call, without their checks, which `first` has passed.

    For a batch of tokens, the checks cost twice as much as the transfer.
    """
    put: Any = pxla.batched_device_put
    return functools.partial(put, jax.typeof(first), first.sharding, devices=devices)


def peers_of(processes: Iterable[int]) -> Peers:
    client, members = distributed.global_state.client, set(processes)
    if client is None and len(members) > 1:
        raise RuntimeError(
            f"the devices belong to {len(members)} processes, which have not met; "
            "call spmd.jax.init() before anything else uses JAX"
        )
    return Peers(client and _CoordinatorStore(client), _ROUNDS, jax.process_index(), members)


class _CoordinatorStore:
    """The key-value store of JAX's coordination service."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def put(self, key: str, value: str) -> None:
        self._client.key_value_set(key, value)

    def get(self, key: str, seconds: float) -> str | None:
        try:
            return str(self._client.blocking_key_value_get(key, int(seconds * 1000)))
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" in str(error):
                return None
            raise

    def folder(self, prefix: str) -> dict[str, str]:
        return dict(self._client.key_value_dir_get(prefix))

    def delete(self, prefix: str) -> None:
        self._client.key_value_delete(prefix)
