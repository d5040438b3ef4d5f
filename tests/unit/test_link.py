"""A pod's reports are not trusted. Here a server of the test's own plays a pod that misbehaves."""

import asyncio
import contextlib
import hmac
import json
from dataclasses import replace

import pytest

from spmd_supervisor.protocol import wire
from spmdjob.api.shape import FIRST_HOST
from spmdjob.control.links import Links
from spmdjob.decide.world import Instance, Node
from tests.unit.rig import PEER_ERROR

INSTANCE = Instance(FIRST_HOST, "uid", 0, 0, address="127.0.0.1", running=True)


async def hear(line, secret):
    """The host as the operator sees it, once the line has been taken or refused."""

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, wire.WireError):
            writer.write(wire.encode(wire.Challenge([wire.VERSION], "n")))
            answer = wire.decode(wire.Answer, await reader.readline())
            proof = wire.Credentials(secret, "uid").prove(wire.Welcome, answer.nonce)
            writer.write(wire.encode(wire.Welcome(proof)) + line)
            await reader.read()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        instances = [(replace(INSTANCE, port=server.sockets[0].getsockname()[1]), Node())]
        with contextlib.closing(Links("secret", 60, lambda: None)) as links:
            while True:
                host = links.hosts(instances)[FIRST_HOST]
                if host.report or host.link_error != "not yet dialled":
                    return host
                await asyncio.sleep(0.01)


def report(**fields):
    return json.dumps(fields).encode() + b"\n"


def test_a_report_from_a_later_release_is_read_and_its_text_made_safe():
    host = asyncio.run(hear(report(attempt=2, notice="\ud800!", later=1), "secret"))
    assert (host.connected, host.report) == (True, wire.Report(2, notice="?!"))


def test_version_1_of_the_wire_stays_as_it_is():
    """Pods outlive the operator that made them, so these exact bytes must keep their meaning."""
    order = b'{"attempt":2,"action":"stop","grace_seconds":30}'
    assert wire.decode(wire.Order, order) == wire.Order(2, wire.STOP, grace_seconds=30)
    line = (
        b'{"attempt":2,"state":"idle","step":7,"source":"runtime","failure":'
        b'{"reason":"Exception","time":1.5,"exit_code":1,"summary":"KeyError"}}\n'
    )
    failure = wire.Failure(wire.EXCEPTION, 1.5, 1, "KeyError", about_a_peer=False)
    expected = wire.Report(2, wire.IDLE, failure=failure, step=7, source=wire.RUNTIME)
    assert asyncio.run(hear(line, "secret")).report == expected
    proof = hmac.new(b"secret", b"Answer uid nonce", "sha256").hexdigest()
    assert wire.Credentials("secret", "uid").prove(wire.Answer, "nonce") == proof


@pytest.mark.parametrize(("said", "heard"), [({}, True), ({"about_a_peer": False}, False)])
def test_a_failure_is_classified_here_only_if_its_supervisor_has_not_done_so(said, heard):
    failure = {"reason": "Exception", "time": 1, "exit_code": 1, "summary": PEER_ERROR} | said
    assert asyncio.run(hear(report(failure=failure), "secret")).report.failure.about_a_peer is heard


def test_another_jobs_pod_at_the_same_address_is_not_believed():
    host = asyncio.run(hear(report(succeeded=True), "another"))
    assert (host.report, host.link_error) == (
        None,
        "the other side does not know this job's secret",
    )


@pytest.mark.parametrize(
    "line",
    [
        b"x" * 10_000_000,
        b"[" * 100_000 + b"\n",
        b"\xff\xfe\n",
        b"[]\n",
        b'{"step": 1' + b"0" * 10_000 + b"}\n",
        report(step=2**64),
        report(step=True),
        report(quiet_seconds=float("nan")),
        report(state=["idle"]),
        report(stacks="x" * (wire.MAX_STACKS + 1)),
        report(failure={"reason": "Exception"}),
        report(failure={"reason": "NodeLost", "time": 1, "exit_code": 1, "summary": ""}),
    ],
    ids=lambda line: str(line[:24]),
)
def test_a_malformed_report_only_drops_its_own_link(line):
    host = asyncio.run(hear(line, "secret"))
    assert (host.connected, host.report) == (False, None)
    assert 0 < len(host.link_error) <= 100
