"""Joining the other processes of the job."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, NamedTuple

import torch.distributed as dist
import torch_xla
import torch_xla.runtime as xr

from spmd.bridge import start as bridge
from spmd.errors import DisagreementError
from spmd.peers.group import Peers, Rounds
from spmd.peers.rendezvous import Rendezvous, find_rendezvous
from spmd.torch import _internals
from spmd.torch._store import JobStore
from spmd.wording import name_some
from spmd_supervisor.joining import addresses, cpu, proxies, seats, trainers, uncaught


class Job(NamedTuple):
    """Processes go by the runtime's numbers here, which on TPU follow the hardware."""

    store: JobStore | None
    rounds: Rounds
    process: int
    process_of_device: list[int]

    def peers(self) -> Peers:
        return Peers(self.store, self.rounds, self.process, self.process_of_device)


def init() -> None:
    """Turn SPMD on, and join the job's other processes. Call it before making an XLA tensor.

    It also makes `torch.distributed`'s default group, on the CPU, unless there is one. A process's
    rank in it is its `torch_xla.runtime.process_index()`. It is safe to repeat.
    """
    joined()


@functools.cache
def joined() -> Job:
    _internals.require_all()
    # With these kernels, which XLA has none of, a transformers model raises in train() and eval().
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    rendezvous = find_rendezvous(os.environ, on_tpu=xr.device_type() == "TPU")
    seat = seats.ALONE if rendezvous is None else rendezvous.seat
    is_a_child = seat.is_an_ancestors()
    if is_a_child:
        # Such as a loader's worker, which imports the script again. The accelerator is taken.
        xr.set_device_type("CPU")
        rendezvous = None
    else:
        bridge.offer(torch_xla)
    if rendezvous is not None:
        cpu.refuse_torch_copies(rendezvous.processes, xr.device_type())
        os.environ.update(proxies.exemptions(os.environ, rendezvous.coordinator))
    elif not is_a_child and not dist.is_initialized():
        _refuse_a_group_of_one()
    if not xr.is_spmd():
        xr.use_spmd()
    job = _alone() if rendezvous is None else _join(rendezvous)
    if not is_a_child:
        seat.take()
        trainers.announce()
    if interface := _interface_for_gloo(rendezvous):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if not dist.is_initialized():
        # A connection of its own, since PyTorch's waits on one would shut our threads out of it.
        store = dist.PrefixStore("torch", job.store.tcp.clone()) if job.store else dist.HashStore()
        dist.init_process_group(
            "gloo", store=store, rank=job.process, world_size=xr.process_count()
        )
    if job.store is not None:
        # After the group, whose own hook would hold back the traceback until ours had exited.
        uncaught.exit_at_once(job.store.tell_peers)
    return job


def _interface_for_gloo(rendezvous: Rendezvous | None) -> str | None:
    """Gloo otherwise listens at whatever the host's name resolves to."""
    if rendezvous is None or rendezvous.is_loopback:
        return "lo" if sys.platform == "linux" else None
    number = addresses.for_gloo(os.environ)
    return number and addresses.interface_with(number)


def _refuse_a_group_of_one() -> None:
    """A script makes its own group only if there is none, so ours would hide the launcher's."""
    size = os.environ.get("WORLD_SIZE", "1")
    if size != "1" and "RANK" in os.environ:
        raise RuntimeError(
            f"WORLD_SIZE is {size}, but spmd.torch.init() found no other host, so each process "
            "would train alone. Start one process on each host, without torchrun; on TPU VMs, set "
            "TPU_WORKER_HOSTNAMES and TPU_WORKER_ID"
        )


def _alone() -> Job:
    if xr.process_count() > 1:
        raise RuntimeError(
            f"the devices belong to {xr.process_count()} processes, but nothing says where the "
            "others are; set TPU_WORKER_HOSTNAMES and TPU_WORKER_ID"
        )
    return Job(None, Rounds(), 0, [0] * xr.global_runtime_device_count())


def _join(rendezvous: Rendezvous) -> Job:
    # The store's host is the launcher's process 0, whose address is known. The runtime's is not.
    store, rounds = JobStore(rendezvous), Rounds()
    sight = {
        "process": xr.process_index(),
        "processes": xr.process_count(),
        "devices": _internals.local_device_ids(),
    }
    by_launcher = Peers(store, rounds, rendezvous.process_id, range(rendezvous.processes))
    owners = by_launcher.settle("init()", sight, process_of_device)
    return Job(store, rounds, xr.process_index(), owners)


def process_of_device(sights: dict[str, Any]) -> list[int]:
    """From what each host's runtime says. They must all be parts of one machine."""
    indices = sorted(sight["process"] for sight in sights.values())
    counts = {sight["processes"] for sight in sights.values()}
    if indices != list(range(len(sights))) or counts != {len(sights)}:
        claims = [f"{host} is {s['process']} of {s['processes']}" for host, s in sights.items()]
        raise DisagreementError(
            f"the job's {len(sights)} processes do not form one mesh: to the runtime, "
            f"{name_some(claims)}. TPU VMs that were created separately are not one slice; create "
            "one larger slice, and start one process on each of its hosts, or make each VM an "
            "island with `islands: true`"
        )
    owners = {device: sight["process"] for sight in sights.values() for device in sight["devices"]}
    return [owners[device] for device in range(len(owners))]
