"""A host's place in an attempt that only some of the job's slices take part in. No I/O."""

from __future__ import annotations

from collections.abc import Mapping

from spmd_supervisor.command.environment import PROCESS_IDS
from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.setup import Setup

_MEGASCALE_ADDRESS = "MEGASCALE_COORDINATOR_ADDRESS"


def member_variables(setup: Setup, env: Mapping[str, str], order: wire.Order) -> Mapping[str, str]:
    """`env` is for the job's full size. The result has ranks that are dense over the members."""
    if not order.members:
        return env
    own, size = int(env["SPMD_SLICE_ID"]), len(order.members)
    rank, in_slice = order.members.index(own), int(env["SPMD_HOSTS_PER_SLICE"]) * setup.processes
    first = rank * in_slice + int(env["SPMD_HOST_ID"]) * setup.processes
    _, colon, port = env.get(_MEGASCALE_ADDRESS, "").rpartition("]")[2].partition(":")
    changes = {
        **dict.fromkeys(("SPMD_NUM_SLICES", "MEGASCALE_NUM_SLICES"), str(size)),
        **dict.fromkeys(("SPMD_NUM_PROCESSES", "JAX_NUM_PROCESSES"), str(size * in_slice)),
        **dict.fromkeys(PROCESS_IDS, str(first)),
        "SPMD_SLICE_ID": str(rank),
        _MEGASCALE_ADDRESS: order.coordinator.rpartition(":")[0] + colon + port,
    }
    # One that something has rewritten is left as it is, so that the host still refuses to start.
    if env.get("MEGASCALE_SLICE_ID") == str(own):
        changes["MEGASCALE_SLICE_ID"] = str(rank)
    ours = set(setup.injected) - set(setup.declared)
    changed = {**env, **{name: value for name, value in changes.items() if name in ours}}
    if size > 1:
        return changed
    # A slice that is alone is started as one of a job with a single slice would be.
    return {k: v for k, v in changed.items() if not (k in ours and k.startswith("MEGASCALE_"))}
