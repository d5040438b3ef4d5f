"""The operator's end of the wire: a connection to each supervisor, redialled until closed."""

import asyncio
import dataclasses
import operator
import secrets
import time
from collections.abc import Callable, Iterable

from spmd_supervisor import wire
from spmdjob.api.shape import HostId
from spmdjob.gang.world import Host, Node, Pod
from spmdjob.link.connection import Connection

_DIAL_SECONDS = 5
# A pod that is starting is dialled often. One that takes long is not.
_FIRST_RETRY_SECONDS = 0.05
_RETRY_GROWTH = 1.1
_LAST_RETRY_SECONDS = 2.0

# Without the figures that are always changing, which can wait for the next regular look.
_FIGURES = {"step", "running_seconds", "quiet_seconds", "longest_step_seconds", "input_wait"}
_news = operator.attrgetter(*{field.name for field in dataclasses.fields(wire.Report)} - _FIGURES)
_ANY_NODE = Node()


class Links:
    """The links of one job, kept in step with its pods."""

    def __init__(self, secret: str, report_seconds: float, on_change: Callable[[], None]) -> None:
        self._secret, self._report_seconds, self._on_change = secret, report_seconds, on_change
        self._links: dict[str, _Link] = {}

    def hosts(
        self,
        pods: Iterable[tuple[Pod, int]],
        node_of: Callable[[Pod], Node] = lambda pod: _ANY_NODE,
    ) -> dict[HostId, Host]:
        """What is known of each pod, which is given with its supervisor's port."""
        old, self._links = self._links, {}
        hosts = {}
        for pod, port in pods:
            link = old.pop(pod.uid, None)
            # From when it has an address: the kubelet takes a second more to say that it runs.
            if link is None and pod.address and not (pod.finished or pod.ending):
                credentials = wire.Credentials(self._secret, pod.uid)
                link = _Link(
                    pod.id, (pod.address, port), credentials, self._report_seconds, self._on_change
                )
            if link is None:
                hosts[pod.id] = Host(pod, node=node_of(pod))
                continue
            if pod.finished or pod.ending:
                link.close()  # Its address may go to another pod. Its last report is kept.
            self._links[pod.uid] = link
            hosts[pod.id] = link.host(pod, node_of(pod))
        for link in old.values():
            link.close()
        return hosts

    def send(self, order_for: Callable[[HostId], wire.Order]) -> None:
        lines: dict[int, bytes] = {}  # Many hosts share an order, which is encoded once.
        for link in self._links.values():
            order = order_for(link.id)
            if id(order) not in lines:
                lines[id(order)] = wire.encode(order)
            link.send(lines[id(order)])

    def close(self) -> None:
        self.hosts([])


class _Link:
    def __init__(
        self,
        host_id: HostId,
        address: tuple[str, int],
        credentials: wire.Credentials,
        report_seconds: float,
        on_change: Callable[[], None],
    ) -> None:
        self.id, self._address, self._credentials = host_id, address, credentials
        self._report_seconds, self._on_change = report_seconds, on_change
        self._order = b""
        self._greeted: Connection | None = None
        self._report: wire.Report | None = None
        self._silent_since: float | None = time.time()
        self._error = "not yet dialled"
        self._task = asyncio.create_task(self._keep_connected())

    def host(self, pod: Pod, node: Node) -> Host:
        if pod.finished or pod.ending:
            return Host(pod, self._report, node=node)
        if not pod.running and self._report is None:
            self._silent_since = time.time()  # It is not silent before it has started.
            return Host(pod, node=node)
        since = self._silent_since
        return Host(pod, self._report, since is None, since, self._error, node)

    def send(self, order: bytes) -> None:
        """The order stands until the next, and is repeated on each new connection."""
        if order != self._order:
            self._order = order
            if self._greeted is not None:
                self._greeted.write(order)

    def close(self) -> None:
        self._task.cancel()

    async def _keep_connected(self) -> None:
        pause = _FIRST_RETRY_SECONDS
        while True:
            try:
                await self._converse()
            except TimeoutError:
                self._error = "no answer"
            except ConnectionRefusedError:
                self._error = "connection refused"
            except (OSError, ValueError) as error:
                self._error = str(error)[:100]
            if self._silent_since is None:
                self._silent_since = time.time()
                self._on_change()
            await asyncio.sleep(pause)
            pause = min(pause * _RETRY_GROWTH, _LAST_RETRY_SECONDS)

    async def _converse(self) -> None:
        patience = _DIAL_SECONDS + 3 * self._report_seconds
        async with asyncio.timeout(_DIAL_SECONDS):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(patience), *self._address
            )
        try:
            await self._greet(connection)
            self._greeted = connection
            connection.write(self._order)
            await connection.follow(self._hear)
        finally:
            self._greeted = None
            connection.close()

    async def _greet(self, connection: Connection) -> None:
        challenge = wire.decode(wire.Challenge, await connection.read())
        if wire.VERSION not in challenge.versions:
            raise wire.WireError(f"the supervisor does not speak version {wire.VERSION}")
        nonce = secrets.token_hex(16)
        proof = self._credentials.prove(wire.Answer, challenge.nonce)
        connection.write(wire.encode(wire.Answer(wire.VERSION, proof, nonce, self._report_seconds)))
        self._credentials.verify(wire.decode(wire.Welcome, await connection.read()), nonce)

    def _hear(self, line: bytes) -> None:
        report = wire.decode(wire.Report, line)
        before, self._report = self._report, report
        was_silent, self._silent_since = self._silent_since is not None, None
        if was_silent or before is None or _news(before) != _news(report):
            self._on_change()
