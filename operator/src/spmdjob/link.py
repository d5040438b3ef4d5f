"""The operator's end of the wire: a connection to each supervisor, redialled until it is closed.

Whatever a pod sends, it costs a bounded amount of memory and time, and affects only its own link.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from spmd_supervisor import wire
from spmdjob.api.shape import HostId
from spmdjob.gang.world import Host, Pod

_DIAL_SECONDS = 5
# A pod that is starting is dialled often. One that takes long is not.
_FIRST_RETRY_SECONDS = 0.05
_RETRY_GROWTH = 1.1
_LAST_RETRY_SECONDS = 2.0
# Reports beyond this rate stay in the pod's own socket buffer.
_REPORT_GAP_SECONDS = 0.02
_BYTES_PER_SECOND = 1024 * 1024


class Links:
    """The links of one job, kept in step with its pods."""

    def __init__(self, secret: str, report_seconds: float, on_change: Callable[[], None]) -> None:
        self._secret, self._report_seconds, self._on_change = secret, report_seconds, on_change
        self._links: dict[str, tuple[HostId, _Link]] = {}
        self._slice_orders: Mapping[int, wire.Order] = {}

    def hosts(self, pods: Iterable[tuple[Pod, int]]) -> dict[HostId, Host]:
        """What is known of each pod, which is given with its supervisor's port."""
        old, self._links = self._links, {}
        hosts = {}
        for pod, port in pods:
            _, link = old.pop(pod.uid, (None, None))
            # From when it has an address: the kubelet takes a second more to say that it runs.
            if link is None and pod.address and not (pod.finished or pod.ending):
                credentials = wire.Credentials(self._secret, pod.uid)
                link = _Link(
                    (pod.address, port), credentials, self._report_seconds, self._on_change
                )
            if link is None:
                hosts[pod.id] = Host(pod)
                continue
            if pod.finished or pod.ending:
                link.close()  # Its address may go to another pod. Its last report is kept.
            self._links[pod.uid] = pod.id, link
            hosts[pod.id] = link.host(pod)
        for _, link in old.values():
            link.close()
        return hosts

    def send(self, order: wire.Order, slice_orders: Mapping[int, wire.Order]) -> None:
        # Compared here, once: a slice's order can be as long as the slice.
        if slice_orders != self._slice_orders:
            self._slice_orders = slice_orders
        for host_id, link in self._links.values():
            link.send(self._slice_orders.get(host_id.slice, order))

    def close(self) -> None:
        self.hosts([])


class _Link:
    def __init__(
        self,
        address: tuple[str, int],
        credentials: wire.Credentials,
        report_seconds: float,
        on_change: Callable[[], None],
    ) -> None:
        self._address, self._credentials = address, credentials
        self._report_seconds, self._on_change = report_seconds, on_change
        self._order: wire.Order | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._report: wire.Report | None = None
        self._silent_since: float | None = time.time()
        self._error = "not yet dialled"
        self._task = asyncio.create_task(self._keep_connected())

    def host(self, pod: Pod) -> Host:
        if pod.finished or pod.ending:
            return Host(pod, self._report)
        if not pod.running and self._silent_since is not None:
            self._silent_since = time.time()  # It is not silent before it has started.
            return Host(pod, self._report)
        return Host(pod, self._report, self._silent_since is None, self._silent_since, self._error)

    def send(self, order: wire.Order) -> None:
        """The order stands until the next, and is repeated on each new connection."""
        if order is not self._order and order != self._order:
            self._order = order
            self._write_order()

    def close(self) -> None:
        self._task.cancel()

    def _write_order(self) -> None:
        if self._writer is None or self._order is None:
            return
        if self._writer.transport.get_write_buffer_size() > wire.MAX_ORDER_BYTES:
            self._writer.transport.abort()
        elif not self._writer.is_closing():
            self._writer.write(wire.encode(self._order))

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
        async with asyncio.timeout(_DIAL_SECONDS):
            reader, writer = await asyncio.open_connection(
                *self._address, limit=wire.MAX_REPORT_BYTES
            )
        with contextlib.ExitStack() as on_exit:
            on_exit.callback(writer.transport.abort)
            on_exit.callback(setattr, self, "_writer", None)
            await self._greet(reader, writer)
            self._writer = writer
            self._write_order()
            while True:
                line = await self._read(reader)
                self._hear(wire.decode(wire.Report, line))
                await asyncio.sleep(max(_REPORT_GAP_SECONDS, len(line) / _BYTES_PER_SECOND))

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        challenge = wire.decode(wire.Challenge, await self._read(reader))
        if wire.VERSION not in challenge.versions:
            raise wire.WireError(f"the supervisor does not speak version {wire.VERSION}")
        nonce = secrets.token_hex(16)
        proof = self._credentials.prove(wire.Answer, challenge.nonce)
        writer.write(wire.encode(wire.Answer(wire.VERSION, proof, nonce, self._report_seconds)))
        self._credentials.verify(wire.decode(wire.Welcome, await self._read(reader)), nonce)

    async def _read(self, reader: asyncio.StreamReader) -> bytes:
        async with asyncio.timeout(_DIAL_SECONDS + 3 * self._report_seconds):
            line = await reader.readline()
        if not line:
            raise wire.WireError("the connection was closed")
        return line

    def _hear(self, report: wire.Report) -> None:
        before, self._report = self._report, report
        was_silent, self._silent_since = self._silent_since is not None, None
        if was_silent or before is None or _news(before) != _news(report):
            self._on_change()


def _news(report: wire.Report) -> wire.Report:
    """Without the figures that are always changing, which can wait for the next regular look."""
    return replace(
        report, step=None, running_seconds=0, quiet_seconds=0, longest_step_seconds=0, input_wait=0
    )
