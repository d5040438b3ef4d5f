"""Feeding across four real JAX processes. `programs/feeding.py` holds the scenarios."""

import json
import re

import numpy as np
import pytest

from tests.runtime.agreeing_claims import AgreeingClaims
from tests.runtime.launcher import run
from tests.runtime.programs import feeding, real_data

# How many rows of the 24 each host holds, and how many data shards there are.
MESHES = {
    "data": (6, 4),
    "pairs": (12, 2),
    "replicated": (24, 1),
    "two axes": (6, 4),
    "shuffled": (6, 4),
    "interleaved": (12, 2),
    "overlapping": (12, 1),
}


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    scratch = {"SCRATCH": str(tmp_path_factory.mktemp("feeding"))}
    return run(["-m", feeding.__name__], 4, devices=2, environment=scratch)


@pytest.fixture
def on_one_device(mesh):
    return json.loads(json.dumps(feeding.load(mesh, "data")["batches"]))


@pytest.mark.parametrize("name", MESHES)
def test_batches_on_any_mesh_equal_those_on_one_device(name, hosts, on_one_device):
    assert len(on_one_device) == 4
    for host in hosts:
        assert host["load"][name]["batches"] == on_one_device


@pytest.mark.parametrize("name", MESHES)
def test_a_host_reads_only_its_devices_rows_and_each_once(name, hosts, on_one_device):
    for host in hosts:
        rows, reads = host["load"][name]["rows"], host["load"][name]["reads"]
        assert len(rows) == MESHES[name][0]
        held = [
            data["pair"][0][row] for _, data, mask in on_one_device for row in rows if mask[row]
        ]
        assert reads == held


def test_a_leaf_s_own_spec_splits_its_sequence_axis(hosts):
    assert {case["token share"] for host in hosts for case in host["load"].values()} == {4}


@pytest.mark.parametrize("name", MESHES)
def test_every_host_gathers_each_example_s_result_and_text_in_order(name, hosts):
    assert [host["gathered"][name] for host in hosts] == [real_data.gathered()] * 4


def test_streams_of_uneven_lengths_each_resume_where_they_were(hosts):
    assert [host["resumed"] for host in hosts] == [real_data.unbroken(4)] * 4


def test_1001_examples_count_as_1001(hosts):
    assert [host["evaluation"] for host in hosts] == [[1001, sum(range(1001))]] * 4


def test_hosts_that_hold_only_padding_read_nothing(hosts):
    assert [host["tiny"]["reads"] for host in hosts] == [[0, 1], [2], [], []]
    for host in hosts:
        [(_, data, mask)] = host["tiny"]["batches"]
        assert (data["pair"][0], mask) == ([0, 1, 2, 0, 0, 0, 0, 0], [True] * 3 + [False] * 5)


@pytest.mark.parametrize("name", MESHES)
def test_streams_of_unequal_length_and_empty_ones_lose_no_row(name, hosts):
    count = MESHES[name][1]
    assert {tuple(host["stream"][name]["shard"]) for host in hosts} == {
        (index, count) for index in range(count)
    }
    streams = range(1, count) if count > 1 else [0]
    expected = [1000 * index + 1 + row for index in streams for row in range(20 * index + 3)]
    for host in hosts:
        batches = host["stream"][name]["batches"]
        ids, doubled = (np.concatenate([data[i] for _, data, _ in batches]) for i in (0, 1))
        mask = np.concatenate([mask for _, _, mask in batches])
        assert sorted(ids[mask]) == expected
        assert doubled[:, 0].tolist() == (2 * ids).tolist()
        assert all(any(mask) for _, _, mask in batches)


def test_streams_that_are_all_empty_yield_nothing(hosts):
    assert [host["mistakes"]["all empty"] for host in hosts] == [0] * 4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("length", r"dataset length: 63 \(process 2 on \S+\) against 64 \(process 0 on"),
        ("seed", r"seed: 1 \(process 2 on \S+\) against 0"),
        ("batch size", r"batch size: 9 \(process 2 on \S+\) against 8"),
        ("start", r"start_step: 1 \(process 2 on"),
        ("mesh", r"mesh: data=2 x model=4 \(process 2 on \S+\) against data=8 x model=1"),
        ("device order", r"the order of the mesh's devices: \w+ \(process 2 on"),
        ("call", r"a feed \(process 2 on \S+\) against a Loader"),
        ("dtype", r"data: float32\[\] \(process 2 on \S+\) against int32"),
        ("unseeded", r"process 0 on \S+ and process 1 on \S+ both hold rows 0 to 3 of step 0"),
        (
            "stream by rank",
            r"process 2 on \S+ and process 3 on \S+ both hold data shard 1 at step 1",
        ),
        ("stream by rank, later", "both hold data shard 1 at step 150"),
    ],
)
def test_hosts_that_disagree_all_get_an_error_that_names_them(mistake, message, hosts):
    for host in hosts:
        assert re.match(f"DisagreementError: .*{message}", host["mistakes"][mistake])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("indivisible", "100 does not split over the 8 positions of data; use 96 or 104"),
        ("indivisible stream", "3 rows does not split over its 2 positions of data; use 2 or 4"),
        ("indivisible sequence", "does not split over the 4 positions of model; use 4 or 8"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_the_nearest_that_do(mistake, message, hosts):
    for host in hosts:
        assert message in host["mistakes"][mistake]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("first read", "example 5, for row 5 of step 0: OSError: bad disk"),
        ("stream read", "its batch for step 1: OSError: connection reset"),
    ],
)
def test_a_read_error_on_one_host_does_not_leave_the_others_waiting(mistake, message, hosts):
    for index, host in enumerate(hosts):
        kind = "ReadError" if index == 2 else "PeerError"
        assert re.match(f"{kind}: process 2 on .*{message}", host["mistakes"][mistake])


def test_one_host_may_feed_a_mesh_of_its_own(hosts):
    assert hosts[1]["alone"] == 4


def test_cpu_hosts_are_grouped_into_the_job_s_slices(hosts):
    assert hosts[0]["across"] == [[0, 2], [0, 2], [1, 3], [1, 3]]


def test_a_long_wait_names_the_host_that_is_missing(hosts):
    complaints = [complaint for host in hosts for complaint in host["complaints"]]
    assert any(complaint.endswith("process 3 to reach a Loader") for complaint in complaints)


class TestAgreeing(AgreeingClaims):
    @pytest.fixture
    def agreed(self, hosts):
        return hosts
