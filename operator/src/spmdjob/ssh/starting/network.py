"""Finds the address at which each host's peers reach it, by trying the routes that they need."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence

from spmdjob.api.shape import Shape
from spmdjob.errors import Invalid
from spmdjob.ssh.naming.machine import Machine
from spmdjob.ssh.naming.settings import ssh_settings
from spmdjob.ssh.reaching.fleet import Remote, on_each
from spmdjob.ssh.reaching.tunnel import HostError
from spmdjob.ssh.record import Addresses
from spmdjob.ssh.starting import routes
from spmdjob.ssh.starting.routes import Route

_LOOPBACK = "127.0.0.1"
_MOST_ADDRESSES = 8
_LOOKUP_SECONDS = 3


class Trial:
    def __init__(
        self,
        shape: Shape,
        ports: Sequence[int],
        remotes: Sequence[Remote],
        own_addresses: Mapping[Remote, list[str]],
    ) -> None:
        """Only the hosts of `own_addresses` take part, since the others have failed already."""
        self._shape, self._ports, self._remotes, self._own = shape, ports, remotes, own_addresses
        self._routes, self._word = routes.routes(shape, ports), secrets.token_hex(8)
        self._bound: dict[int, dict[int, int]] = {}
        # By the host and whether it is between islands, and then by the address.
        self._tried: dict[tuple[int, bool], dict[str, dict[Route, str]]] = {}
        self._stated: dict[tuple[int, bool], str] = {}
        self.problems: list[tuple[Remote, str]] = []

    async def run(self, remark: Callable[[str], None]) -> Addresses:
        """The result holds only if there are no problems."""
        self.problems += (await on_each(self._own, self._listen))[1].items()
        groups: dict[tuple[int, bool], list[Route]] = {}
        for route in self._routes:
            if route.source in self._bound and route.port in self._bound.get(route.target, ()):
                groups.setdefault((route.target, route.far), []).append(route)
        await asyncio.gather(*(self._resolve(*key, groups[key]) for key in groups))
        # The likeliest address alone first, since one that leads nowhere takes seconds to fail.
        await self._try({key: self._candidates(*key)[:1] for key in groups}, groups)
        failed = [key for key in groups if not self._is_reached(key)]
        more = await asyncio.gather(*(self._last_resorts(*key) for key in failed))
        await self._try(dict(zip(failed, more, strict=True)), groups)

        names = [remote.name for remote in self._remotes]
        for key in (key for key in failed if not self._is_reached(key)):
            problem = "it has no network address but its loopback"
            if tried := self._tried.get(key):
                problem = routes.explain(tried, names, self._ports)
            self.problems.append((self._remotes[key[0]], problem))
        chosen = {key: routes.best(tried) for key, tried in self._tried.items()}
        lacks = (routes.blocked(self._tried[k][at], optional=True) for k, at in chosen.items())
        if any(lacks) and not self.problems:
            remark("a firewall closes most ports, so hosts cannot hold copies of snapshots")
        indices = range(len(self._remotes))
        near = [chosen.get((index, False), _LOOPBACK) for index in indices]
        far = [chosen.get((index, True), near[index]) for index in indices]
        return Addresses(near=near, far=far if self._shape.islands else [])

    async def _listen(self, remote: Remote) -> None:
        ports = sorted(routes.ports_to_hold(self._shape, remote.index, self._ports, self._routes))
        answer = await remote.ask("listen", ports=ports, word=self._word_of(remote.index))
        self._bound[remote.index] = dict(answer["ports"])
        for port, why in answer["taken"]:
            other = ", or choose others with --ports" * (port in self._ports)
            problem = f"the job needs its TCP port {port} ({why}); end what listens there{other}"
            self.problems.append((remote, problem))

    async def _resolve(self, target: int, far: bool, ways: list[Route]) -> None:
        """A name is looked up by a peer, since on the host itself it may lead to the loopback."""
        if (stated := self._remotes[target].machine.address) and (far or not self._shape.islands):
            peer = self._remotes[max(ways, key=lambda route: route.source != target).source]
            self._stated[target, far] = stated
            with contextlib.suppress(HostError):
                self._stated[target, far] = await peer.ask("resolve", name=stated)

    def _candidates(self, target: int, far: bool) -> list[str]:
        if stated := self._stated.get((target, far)):
            return [stated]
        machine, own = self._remotes[target].machine, self._own[self._remotes[target]]
        # Within a world, the frameworks tell each other the addresses that they listen at.
        known = [one for one in machine.known_addresses if far or one in own]
        return list(dict.fromkeys([*known[:1], *own[:1], *known, *own]))[:_MOST_ADDRESSES]

    async def _last_resorts(self, target: int, far: bool) -> list[str]:
        machine = self._remotes[target].machine
        public = await _as_known_here(machine) if far and not machine.address else []
        untried = dict.fromkeys([*self._candidates(target, far), *public])
        return [address for address in untried if address not in self._tried.get((target, far), ())]

    async def _try(
        self,
        addresses: Mapping[tuple[int, bool], list[str]],
        groups: Mapping[tuple[int, bool], list[Route]],
    ) -> None:
        dials: dict[Remote, list[tuple[Route, str]]] = {}
        for key, each in addresses.items():
            for address in each:
                self._tried.setdefault(key, {})[address] = {}
                for route in groups[key]:
                    dials.setdefault(self._remotes[route.source], []).append((route, address))

        async def dial(remote: Remote) -> None:
            targets = [
                (address, self._bound[route.target][route.port], self._word_of(route.target))
                for route, address in dials[remote]
            ]
            outcomes = await remote.ask("probe", targets=targets)
            for (route, address), outcome in zip(dials[remote], outcomes, strict=True):
                self._tried[route.target, route.far][address][route] = outcome

        self.problems += (await on_each(dials, dial))[1].items()

    def _is_reached(self, key: tuple[int, bool]) -> bool:
        return any(not routes.blocked(one) for one in self._tried.get(key, {}).values())

    def _word_of(self, index: int) -> str:
        return f"{self._word}-{index:06}"


async def _as_known_here(machine: Machine) -> list[str]:
    """The address at which `ssh` reaches it, which behind a NAT the host itself does not know."""
    with contextlib.suppress(Invalid, OSError, KeyError, UnicodeError):
        async with asyncio.timeout(_LOOKUP_SECONDS):
            settings = await asyncio.to_thread(ssh_settings, machine.destination, machine.options)
            name = settings["hostname"][0]
            found = await asyncio.get_running_loop().getaddrinfo(name, 0, type=socket.SOCK_STREAM)
            addresses = (str(answer[4][0]) for answer in found)
            return [one for one in addresses if not one.startswith(("127.", "::1"))][:2]
    return []
