"""Who can connect, and what can be read or changed on the way."""

import json
import socket
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from spmd.islands import channel
from spmd.islands.channel import Channel
from spmd.islands.doors import split_address
from spmd.islands.hand import Hand
from spmd.islands.seats import Seat

ENCRYPTED = {"SPMD_ENCRYPT_ISLANDS": "1"}


def listening_addresses(pid):
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            sockets.add(str(descriptor.readlink()))
    tables = (Path(f"/proc/{pid}/net", name) for name in ("tcp", "tcp6"))
    rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()[1:]]
    return [r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets]


def test_strangers_learn_nothing_hold_little_and_keep_no_island_out(make_job):
    job = make_job(2, hosts=2, minimum=1).start(0)
    job.train(1)
    door, captain = split_address(job.seats[0].door), job.hosts(0)[0]
    for host in job.hosts():
        assert listening_addresses(host.pid) == ["0100007F"]
    with closing(Channel(socket.create_connection(door))) as wrong:
        greeting = {"seat": [1, 0], "encrypts": False, "route": [-1, [[0, 0], -1]], "host": "x"}
        with pytest.raises(ConnectionError):
            wrong.greet(b"another job's key", greeting, dials=True)
    for junk in (b"GET / HTTP/1.1\r\n\r\n", b"spmd-isl" + b"\xff" * 5000):
        with socket.create_connection(door) as stranger, suppress(ConnectionResetError):
            stranger.sendall(junk)
            assert len(stranger.makefile("rb").read()) <= 40  # A name and a nonce.
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(door)).recv(1)
        assert len(list(Path(f"/proc/{captain.pid}/task").iterdir())) < 200
        job.start(1).train_until_all_are_in()
    assert job.finish()[-1] == (0, 1)


@pytest.mark.parametrize("variables", [{}, ENCRYPTED], ids=["plain", "encrypted"])
def test_encryption_hides_the_arrays_and_an_altered_byte_is_sent_again(make_job, variables):
    job, heard, altered = make_job(2, script="carry", megabytes=3), [], []

    def tap(sender, receiver, data):
        heard.append(data)
        if variables and len(data) > 5000 and len(altered) < 3:
            altered.append(data := data[:4000] + bytes([data[4000] ^ 0x40]) + data[4001:])
        return data

    job.board.tap = tap
    job.start(0, 1, variables=variables).allow(1)
    assert job.errors() == [None, None], job.explain()
    assert all(host.events("mean")[0]["is_right"] for host in job.hosts())
    for plain in (b"@ABC@ABC", b'["offer"'):
        assert (plain in b"".join(heard)) == (not variables)
    assert ("altered on the way" in job.explain()) == bool(variables)


@pytest.mark.parametrize(
    ("difference", "words"),
    [({"variables": ENCRYPTED}, "SPMD_ENCRYPT_ISLANDS"), ({"version": 2}, "the version of")],
)
def test_islands_that_differ_in_how_they_talk_get_an_error(make_job, difference, words):
    job = make_job(2)
    job.seat(0, 1)
    for error in job.start(0).start(1, **difference).errors():
        assert error.startswith(f"DisagreementError: hosts disagree on {words}")
        assert "island 0" in error
        assert "island 1" in error


def test_a_donor_that_was_replaced_cannot_spoil_the_next_ones_gift():
    reports, old, new = [], Seat(0, 0), Seat(1, 0)
    hand = Hand(Seat(2, 0), reports.append)
    hand.links = {old: None, new: None}

    def arrives(sender, *message, body=b""):
        if body:
            hand.room(sender, list(message), len(body))[:] = body
        hand.take(sender, list(message), memoryview(body))

    arrives(old, "buffer", "w", 4)
    arrives(new, "buffer", "w", 4)
    arrives(new, "piece", "w", 0, body=b"ne")
    arrives(old, "piece", "w", 0, body=b"ol")
    hand.forget(old)
    arrives(old, "piece", "w", 2, body=b"d!")
    arrives(new, "piece", "w", 2, body=b"w!")
    for sender in (old, new):
        arrives(sender, "given", [[5, 6, 6, 6], None])
    assert reports == [["fetched", new, True]]
    hand.obey(["entered", [1, 2], new])
    assert hand.delivery.buffers["w"].tobytes() == b"new!"


def test_sealed_frames_outlast_a_change_of_key_and_cannot_be_replayed(monkeypatch):
    monkeypatch.setattr(channel, "_SEALS_PER_KEY", 4)
    with socket.create_server(("127.0.0.1", 0)) as server:
        near = socket.create_connection(server.getsockname())
        far = server.accept()[0]
    with near, far:
        ours, theirs, greeting = Channel(near), Channel(far), {"encrypts": True}
        answer = threading.Thread(target=lambda: theirs.greet(b"key", greeting, dials=False))
        answer.start()
        ours.greet(b"key", greeting, dials=True)
        answer.join()
        for count in range(9):
            ours.send(count, head := json.dumps([count]).encode())
            recorded = far.recv(1000, socket.MSG_PEEK)
            assert theirs.receive() == (count, head, 0)
        near.sendall(recorded)
        with pytest.raises(ConnectionError, match="altered"):
            theirs.receive()
