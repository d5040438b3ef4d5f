"""Several hosts' snapshots. The hosts are threads, with real memory and real connections."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from spmd.checkpoints.snapshots import planning
from spmd.checkpoints.snapshots.choosing import choose
from spmd.checkpoints.snapshots.image import Cut, Restored, Unusable
from spmd.checkpoints.snapshots.keeper import Snapshots
from spmd.checkpoints.snapshots.link import Port
from spmd.checkpoints.snapshots.shelf import Label, Shelf
from spmd.peers.group import Peers, Rounds
from spmd_supervisor.protocol import wire
from tests.runtime.snapshots import Memory, limit_memory


class Store:
    def __init__(self):
        self._values, self._changed = {}, threading.Condition()

    def put(self, key, value):
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def get(self, key, seconds):
        with self._changed:
            return self._changed.wait_for(lambda: self._values.get(key), seconds)

    def folder(self, prefix):
        return {k: v for k, v in self._values.copy().items() if k.startswith(f"{prefix}/")}

    def delete(self, prefix):
        for key in self.folder(prefix):
            del self._values[key]


class Shards:
    """A state is which shard it is, its step, and its size."""

    def cut(self, held):
        shard, step, size = held
        return Cut(lambda: (shard, [np.full(size, step, np.uint8)]), False)

    def fit(self, description, pieces, like, allow_cast):
        return lambda: Restored((description, *set(pieces[0].tolist())), None)


class Job:
    def __init__(self, count):
        self.memories = [Memory() for _ in range(count)]
        self.variables = lambda host: {}

    def lose(self, *hosts):
        for host in hosts:
            self.memories[host].close()
            self.memories[host] = Memory()

    def attempt(self, steps=(), state=lambda host, step: (host, step, 1000), nodes="abcd"):
        """What each host resumed from. They run at their own pace, and then all fail."""
        store, count = Store(), len(self.memories)
        ended = threading.Barrier(count)

        def run(host):
            env = self.memories[host].variables() | {"SPMD_COORDINATOR": "127.0.0.1:1"}
            env |= self.variables(host)
            peers = Peers(store, Rounds(), host, range(count))
            snapshots = Snapshots(Shards(), peers, "run", env | {"SPMD_NODE": nodes[host]})
            with contextlib.closing(snapshots):
                snapshots.look()
                found = snapshots.newer_than(None, False, None)
                why = snapshots.end_restore(found)
                for step in steps:
                    snapshots.offer(step, state(host, step), None, is_due=True)
                if steps:
                    snapshots.look()  # It waits for the last copies.
                ended.wait()
            return (found.origin, *found.state) if found else why

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(run, range(count)))


@pytest.fixture
def job():
    job = Job(4)
    yield job
    for memory in job.memories:
        memory.close()


def test_any_one_host_may_be_lost_but_not_with_the_keeper_of_its_copy(job):
    job.attempt(range(5))
    assert job.attempt(range(5, 10)) == [("Snapshot", host, 4) for host in range(4)]
    for lost in range(4):
        job.lose(lost)
        step = 9 + 5 * lost
        resumed = job.attempt(range(step + 1, step + 6))
        assert resumed == [("PeerSnapshot", host, step) for host in range(4)]
    job.lose(1, 2)
    assert set(job.attempt()) == {"no host has a whole snapshot of the shards of process 1"}
    assert set(job.attempt()) == {"no host holds a snapshot"}


def test_a_node_with_two_hosts_may_be_lost(job):
    job.attempt(range(3), nodes="aabb")
    job.lose(0, 1)
    assert job.attempt() == [("PeerSnapshot", host, 2) for host in range(4)]


def test_replicas_stand_in_for_each_other_without_copies_until_they_part(job):
    def state(host, step):
        return host % 2 if step < 5 else host, step, 2**22

    job.attempt(range(3), state)
    assert all(memory.used < 3 * 2**22 for memory in job.memories)
    job.lose(0, 1)
    assert job.attempt(range(3, 7), state) == [("PeerSnapshot", host % 2, 2) for host in range(4)]
    job.lose(2)
    assert job.attempt() == [("PeerSnapshot", host, 6) for host in range(4)]


def test_hosts_whose_numbers_have_changed_get_their_own_shards(job):
    job.attempt(range(3))
    job.memories.reverse()
    assert job.attempt() == [("PeerSnapshot", host, 2) for host in range(4)]
    assert [resumed[1:] for resumed in job.attempt()] == [(host, 2) for host in range(4)]


class Elastic(Job):
    """Slices of two hosts. Only an attempt's members are told of it."""

    def __init__(self, slices):
        super().__init__(2 * slices)
        self.all, self.attempts = self.memories, itertools.count()

    def on(self, members, steps=(), *, shard=lambda host: host % 2, offset=0):
        order = wire.Order(next(self.attempts), wire.RUN, members=members)
        self.memories = [self.all[2 * member + host] for member in members for host in range(2)]
        for memory in self.memories:
            memory.kept.begin(order)
        return self.attempt(steps, lambda host, step: (shard(host), step + offset, 99), "abcdef")


@pytest.fixture
def elastic():
    job = Elastic(3)
    yield job
    for memory in job.all:
        memory.close()


def test_slices_that_are_replicas_resume_from_snapshots_at_any_size(elastic):
    elastic.on((0, 1, 2), range(3))
    assert elastic.on((1, 2)) == [("Snapshot", host % 2, 2) for host in range(4)]
    assert elastic.on((2,), range(3, 6)) == [("Snapshot", host, 2) for host in range(2)]
    assert elastic.on((0, 1, 2)) == [("PeerSnapshot", host % 2, 5) for host in range(6)]


def test_a_state_that_is_split_over_slices_is_not_taken_from_snapshots_of_another_size(elastic):
    elastic.on((0, 1), range(3), shard=int)
    (why,) = set(elastic.on((0,)))
    assert "of 4 processes, and this job has 2, which lack some of their shards" in why


def test_a_slice_that_was_left_out_brings_back_no_snapshot_of_an_abandoned_state(elastic):
    elastic.on((0, 1), range(9), shard=int)
    elastic.on((0,), range(3), offset=100)
    assert elastic.on((0, 1)) == [("PeerSnapshot", host % 2, 102) for host in range(4)]
    elastic.on((0, 2), range(3, 5), shard=int, offset=100)
    assert set(elastic.on((1,))) == {"no host holds a snapshot"}


def test_a_state_that_outgrows_its_buffers_misses_one_snapshot(job):
    def state(host, step):
        return host, step, 2**22 if host == 2 and step >= 3 else 1000

    job.attempt(range(4), state)
    assert job.attempt(range(3, 5), state) == [("Snapshot", host, 2) for host in range(4)]
    job.lose(2)
    assert job.attempt() == [("PeerSnapshot", host, 4) for host in range(4)]


def test_hosts_that_share_memory_go_without_if_all_do_not_fit(job, monkeypatch, tmp_path, caplog):
    limit_memory(monkeypatch, tmp_path, 10**8, 5 * 10**7)
    job.attempt(range(3), lambda host, step: (host, step, 2 * 10**6))
    assert [memory.used for memory in job.memories] == [0] * 4
    assert caplog.text.count("they need 57 MB more") == 1


def test_a_host_that_cannot_reach_its_keeper_says_so_and_keeps_its_own(job, caplog):
    job.memories[1].close()
    job.memories[1] = Memory("another job's secret")
    job.attempt(range(3))
    assert caplog.text.count("cannot copy its snapshots to 127.0.0.1 port") == 2
    assert job.attempt() == [("Snapshot", host, 2) for host in range(4)]


def test_copies_go_to_the_addresses_that_hosts_are_told(job, monkeypatch):
    dialled, dial = set(), Port.dial
    monkeypatch.setattr(Port, "dial", lambda port, to: dialled.add(to[0]) or dial(port, to))
    job.variables = lambda host: {"SPMD_HOST_ADDRESS": f"127.0.0.{2 + host}"}
    job.attempt(range(3))
    job.lose(1)
    assert [found[1:] for found in job.attempt()] == [(host, 2) for host in range(4)]
    assert dialled == {f"127.0.0.{2 + host}" for host in range(4)}


def test_a_port_answers_only_its_own_job_attempt_and_folder():
    def port(memory, folder="run", attempt="1"):
        shelf = stack.enter_context(contextlib.closing(Shelf(memory.variables(), folder)))
        return stack.enter_context(contextlib.closing(Port(shelf, "127.0.0.1:1", attempt)))

    with contextlib.ExitStack() as stack:
        ours, peer, stranger = (
            stack.enter_context(contextlib.closing(Memory(secret))) for secret in "aab"
        )
        address = port(ours).address
        assert address[0] == "127.0.0.1"
        port(peer).dial(address).close()
        for other in (port(stranger), port(peer, attempt="0"), port(peer, folder="other")):
            with pytest.raises(ConnectionError):
                other.dial(address)
        with pytest.raises(Unusable, match="3 other Checkpointers"):
            port(peer)
        folder, key, *_ = ours.variables()["SPMD_SNAPSHOT_MEMORY"].split()
    assert not os.path.exists(f"{folder}/{key}")


def members(hosts, nodes, slices, likenesses):
    places = zip(hosts, nodes, slices, likenesses, strict=True)
    return [planning.Member(*place, 1, 1, [0] * 4, "pool", 1, 1) for place in places]


@pytest.mark.parametrize(
    ("places", "keepers"),
    [
        (("00", "aa", "ss", "xy"), [None, None]),
        (("0011", "aaaa", "ssss", "wxyz"), [2, 3, 0, 1]),
        (("0123", "abab", "ssss", "wxyz"), [1, 2, 3, 0]),
        (("0123", "abcd", "sstt", "wxyz"), [2, 3, 0, 1]),
        (("0123", "abab", "sstt", "wxyz"), [1, 2, 3, 0]),
        (("0123", "abcd", "sstt", "xyxy"), [None] * 4),
        (("0123", "aabb", "ssss", "xxyy"), [2, 3, 0, 1]),
    ],
    ids=[
        "one host",
        "two processes on each",
        "another node",
        "another slice",
        "a node counts for more than a slice",
        "replicas in another slice",
        "replicas on the same node",
    ],
)
def test_a_copy_is_kept_as_far_away_as_can_be(places, keepers):
    assert planning.keepers(members(*places)) == keepers


def test_the_choice_is_the_newest_step_that_every_shard_has():
    def label(step, owner, processes=2):
        return Label("job", "run", processes, step, hex(1 << owner), 0)

    choice = choose([[label(8, 0), label(7, 0)], [None, label(7, 1), label(8, 0)]])
    assert (choice.step, choice.sources) == (7, [(0, 1), (1, 1)])
    assert "of 3 processes, and this job has 2" in choose([[label(1, 0, 3)], [label(1, 1, 3)]]).why
