"""The deciding end of the wire: a connection to each supervisor, redialled until closed."""

import asyncio
import dataclasses
import functools
import operator
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable

from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.wording import classified
from spmdjob.api.shape import HostId
from spmdjob.control.connection import Connection
from spmdjob.decide.world import Host, Instance, Node

_DIAL_SECONDS = 5
# An instance that is starting is dialled often. One that takes long is not.
_FIRST_RETRY_SECONDS = 0.05
_RETRY_GROWTH = 1.1
_LAST_RETRY_SECONDS = 2.0

# Without the figures that are always changing, which can wait for the next regular look.
_FIGURES = {"step", "running_seconds", "quiet_seconds", "longest_step_seconds", "input_wait"}
_news = operator.attrgetter(*{field.name for field in dataclasses.fields(wire.Report)} - _FIGURES)


# Opens a connection to an instance's supervisor, with a protocol from the factory.
Dial = Callable[[Instance, Callable[[], Connection]], Awaitable[Connection]]


async def _by_tcp(instance: Instance, factory: Callable[[], Connection]) -> Connection:
    assert instance.address is not None
    loop = asyncio.get_running_loop()
    return (await loop.create_connection(factory, instance.address, instance.port))[1]


class Links:
    """The links of one job, kept in step with its instances."""

    def __init__(
        self,
        secret: str,
        report_seconds: float,
        on_change: Callable[[], None],
        dial: Dial = _by_tcp,
    ) -> None:
        self._secret, self._report_seconds, self._on_change = secret, report_seconds, on_change
        self._dial = dial
        self._links: dict[str, _Link] = {}

    def hosts(self, instances: Iterable[tuple[Instance, Node]]) -> dict[HostId, Host]:
        """What is known of each instance, which is given with its node."""
        old, self._links = self._links, {}
        hosts = {}
        for instance, node in instances:
            link, ended = old.pop(instance.uid, None), instance.finished or instance.ending
            # From when it has an address: a backend may take a second more to say that it runs.
            if link is None and instance.address and not ended:
                dial = functools.partial(self._dial, instance)
                credentials = wire.Credentials(self._secret, instance.uid)
                link = _Link(instance.id, dial, credentials, self._report_seconds, self._on_change)
            if link is None:
                hosts[instance.id] = Host(instance, node=node)
                continue
            if ended:
                link.close()  # Its address may go to another. Its last report is kept.
            self._links[instance.uid] = link
            hosts[instance.id] = link.host(instance, node)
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
        dial: Callable[[Callable[[], Connection]], Awaitable[Connection]],
        credentials: wire.Credentials,
        report_seconds: float,
        on_change: Callable[[], None],
    ) -> None:
        self.id, self._dial, self._credentials = host_id, dial, credentials
        self._report_seconds, self._on_change = report_seconds, on_change
        self._order = b""
        self._greeted: Connection | None = None
        self._report: wire.Report | None = None
        self._silent_since: float | None = time.time()
        self._error = "not yet dialled"
        self._task = asyncio.create_task(self._keep_connected())

    def host(self, instance: Instance, node: Node) -> Host:
        if instance.finished or instance.ending:
            return Host(instance, self._report, node=node)
        if not instance.running and self._report is None:
            self._silent_since = time.time()  # It is not silent before it has started.
            return Host(instance, node=node)
        since = self._silent_since
        return Host(instance, self._report, since is None, since, self._error, node)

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
            except Exception as error:  # Or the link would end, and nothing would say why.
                self._error = repr(error)[:100]
            if self._silent_since is None:
                self._silent_since = time.time()
                self._on_change()
            await asyncio.sleep(pause)
            pause = min(pause * _RETRY_GROWTH, _LAST_RETRY_SECONDS)

    async def _converse(self) -> None:
        patience = _DIAL_SECONDS + 3 * self._report_seconds
        async with asyncio.timeout(_DIAL_SECONDS):
            connection = await self._dial(lambda: Connection(patience))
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
        if report.failure is not None:
            report = dataclasses.replace(report, failure=classified(report.failure))
        before, self._report = self._report, report
        was_silent, self._silent_since = self._silent_since is not None, None
        if was_silent or before is None or _news(before) != _news(report):
            self._on_change()
