"""Who may give orders, and which orders count."""

import contextlib
import itertools
import signal
from collections import Counter

import pytest

from spmd_supervisor.command.names import neighbours
from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.wire import EXIT, IDLE, RUN, RUNNING, STOP
from tests.jobs import is_alive, script
from tests.supervisor.conftest import CREDENTIALS, Connection

NOTES_ITS_START = script("""
    with open("starts", "a") as file: file.write(f"{attempt} {os.getpid()}\\n")
    touch(f"up{attempt}")
    forever()
""")


def starts(supervised):
    lines = (supervised.folder / "starts").read_text().splitlines()
    return [tuple(map(int, line.split())) for line in lines]


def test_a_repeated_late_or_overruled_order_starts_nothing(supervise):
    supervised = supervise(NOTES_ITS_START)
    supervised.order(STOP, 0)
    supervised.order(RUN, 0)
    supervised.report(attempt=0, state=IDLE)
    for action, attempt in [(RUN, 1), (RUN, 1), (STOP, 0), (EXIT, 0), (RUN, 0), (RUN, 1)]:
        supervised.order(action, attempt)
    supervised.wrote("up1")
    supervised.order(STOP, 1)
    supervised.order(RUN, 1)
    supervised.order(RUN, 2)
    supervised.wrote("up2")
    assert [attempt for attempt, _ in starts(supervised)] == [1, 2]


def test_a_host_that_missed_the_stop_ends_the_old_attempt_before_the_new(supervise):
    supervised = supervise(NOTES_ITS_START)
    supervised.order(RUN, 0)
    supervised.wrote("up0")
    supervised.order(RUN, 3)
    supervised.report(attempt=3, state=RUNNING)
    assert not is_alive(starts(supervised)[0][1])


def test_training_outlives_the_operators_connection(supervise):
    supervised = supervise(script("touch('up'); until('go')"))
    supervised.order(RUN)
    supervised.wrote("up")
    supervised.operator.lines.close()
    supervised.operator.socket.close()
    (supervised.folder / "go").touch()
    assert supervised.connect().report(state=IDLE).succeeded


@pytest.mark.parametrize(
    "claim",
    [
        {"credentials": wire.Credentials("another job's", "uid")},
        {"credentials": wire.Credentials(CREDENTIALS.secret, "another pod")},
        {"nonce": "from an earlier connection"},
    ],
    ids=["wrong secret", "wrong pod", "replayed"],
)
def test_a_stranger_hears_nothing(supervise, claim):
    assert Connection(supervise(NOTES_ITS_START).port).answer(**claim) == b""


def test_an_order_without_the_handshake_is_not_obeyed(supervise):
    supervised = supervise(NOTES_ITS_START)
    stranger = Connection(supervised.port)
    stranger.send(wire.Order(5, RUN))
    assert stranger.lines.readline() == b""
    assert supervised.connect().report().attempt == wire.NO_ATTEMPT


def test_idle_and_garbled_connections_do_not_shut_the_operator_out(supervise):
    supervised = supervise(script("pass"))
    strangers = [Connection(supervised.port) for _ in range(100)]
    with contextlib.suppress(OSError):
        strangers[-1].socket.sendall(b"\xff" * 100_000)
    supervised.connect().send(wire.Order(0, RUN))
    assert supervised.report(attempt=0, state=IDLE).succeeded


@pytest.mark.parametrize(
    ("body", "code"),
    [("pass", 0), ("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 128 + signal.SIGKILL)],
)
def test_it_exits_only_when_told_to_and_with_the_commands_status(supervise, body, code):
    supervised = supervise(script(body))
    supervised.run_to_the_end()
    assert supervised.process.poll() is None
    supervised.order(EXIT)
    assert supervised.process.wait() == code


def test_it_waits_for_a_name_to_give_the_right_address(supervise):
    supervised = supervise(NOTES_ITS_START)
    supervised.order(RUN, 0, addresses={"localhost": "127.0.0.9"})
    report = supervised.report(lambda report: report.notice)
    assert report.state == wire.RESOLVING
    assert report.notice.startswith("waiting for the name localhost to resolve to 127.0.0.9, not ")
    supervised.order(RUN, 1, addresses={"localhost": "127.0.0.1"})
    supervised.wrote("up1")
    assert [attempt for attempt, _ in starts(supervised)] == [1]


@pytest.mark.parametrize("hosts", [4, 100])
def test_each_host_looks_up_a_few_names_and_each_name_is_looked_up(hosts):
    listed = ",".join(f"job-0-{host}.job" for host in range(hosts))
    shares = [
        neighbours({"TPU_WORKER_HOSTNAMES": listed, "SPMD_HOST_ID": str(host)})
        for host in range(hosts)
    ]
    few = min(hosts, wire.MAX_NAMES)
    assert {len(set(share)) for share in shares} == {few}
    assert Counter(itertools.chain(*shares)) == dict.fromkeys(listed.split(","), few)
