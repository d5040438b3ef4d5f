"""Asks other hosts about one that is silent. The fault may be in this computer's own network."""

import asyncio
import time

from spmd_supervisor.host.probes import SILENT
from spmdjob.api.shape import TPU_PORT
from spmdjob.decide.world import Node
from spmdjob.ssh.reaching.fleet import Remote, on_each
from spmdjob.ssh.running.copies import Copies

_EVERY_SECONDS = 4
_MOST_WITNESSES = 3
# Long enough for a link between hosts to fail and heal with no harm done.
_ROUNDS = 2
_SSH_PORT = 22


class Witnesses:
    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        self._asking: dict[Remote, asyncio.Task[None]] = {}
        self._lost_since: dict[Remote, float] = {}

    def node_of(self, remote: Remote) -> Node:
        if remote.connected:
            self._lost_since.pop(remote, None)
        elif remote not in self._asking or self._asking[remote].done():
            self._asking[remote] = asyncio.create_task(self._keep_asking(remote))
        return Node(unready_since=self._lost_since.get(remote))

    def close(self) -> None:
        for task in self._asking.values():
            task.cancel()

    async def _keep_asking(self, remote: Remote) -> None:
        rounds = 0
        while not remote.connected:
            rounds = rounds + 1 if await self._is_silent_to_all(remote) else 0
            if rounds >= _ROUNDS and not remote.connected:
                self._lost_since.setdefault(remote, time.time())
            else:
                self._lost_since.pop(remote, None)
            await asyncio.sleep(_EVERY_SECONDS)

    async def _is_silent_to_all(self, remote: Remote) -> bool:
        """A refused connection is an answer too. One of the ports has been seen to be open."""
        record, peers = self._copies.record, list(self._copies.sights)
        size, addresses = record.job.spec.shape.mesh_hosts, record.addresses
        own_world = [one for one in peers if one.index // size == remote.index // size]
        address = (addresses.near if own_world else addresses.far or addresses.near)[remote.index]
        peers = sorted(own_world or peers, key=lambda one: abs(one.index - remote.index))
        ports = (record.ports[0], record.ports[-1], TPU_PORT, _SSH_PORT)
        targets = [(address, port, "") for port in ports]
        said, _ = await on_each(peers[:_MOST_WITNESSES], lambda p: p.ask("probe", targets=targets))
        return {outcome for outcomes in said.values() for outcome in outcomes} == {SILENT}
