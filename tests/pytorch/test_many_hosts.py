"""Unchanged torch_xla on several hosts, with TPUs' topologies. Four starts serve most tests."""

import json
import re

import jax
import numpy as np
import pytest

import spmd.jax
from tests import proxy
from tests.pytorch import hosts
from tests.runtime import launcher
from tests.runtime.accidents import AccidentClaims
from tests.runtime.agreeing_claims import AgreeingClaims
from tests.runtime.programs import real_data
from tests.tpu import devices_of

pytestmark = pytest.mark.skipif(hosts.obstacle() is not None, reason=str(hosts.obstacle()))

LENGTH, BATCH_SIZE, SEED = 75, 32, 7
# For each start: its TPU, its slices, and for each mesh the axes, batch axes and tokens' axis.
FEEDS = {
    "four_hosts": (
        "v5e-16",
        1,
        {
            "one axis": [{"data": -1}, "data"],
            "data x tensor": [{"data": 2, "tensor": 8}, "data"],
            "a split sequence": [{"data": 4, "sequence": 4}, "data", "sequence"],
            "two batch axes": [{"data": 2, "tensor": 2, "fsdp": 4}, ["fsdp", "data"]],
        },
    ),
    "two_slices": (
        "v4-16",
        2,
        {"two slices": [{"data": 2, "fsdp": 4, "tensor": 2}, ["data", "fsdp"]]},
    ),
    "v3": ("v3-32", 1, {"v3": [{"data": 4, "tensor": 8}, "data"]}),
    "resumed": ("tpu7x-16", 1, {"tpu7x": [{"data": 8, "tensor": 2}, "data"]}),
}
MESHES = [(start, mesh) for start, (_, _, meshes) in FEEDS.items() for mesh in meshes]


def command(*programs):
    return ["-m", "tests.pytorch.programs", json.dumps(programs)]


def run(start, *programs, **options):
    accelerator, slices, meshes = FEEDS[start]
    arguments = command(["group"], ["feeding", meshes], *programs)
    return hosts.run(arguments, accelerator, slices=slices, **options)


def ssh_loop(host, count, port):
    names = ",".join(["127.0.0.1"] * count)
    return {
        "TPU_WORKER_HOSTNAMES": names,
        "TPU_WORKER_ID": str(host),
        "JAX_COORDINATOR_PORT": str(port),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def four_hosts(folder, tmp_path_factory):
    """One host has SIGTERM in step 4, when no save is due."""
    training = ["training", str(folder), {"fsdp": -1}, 0, [4, 2]]
    data = ["data", str(tmp_path_factory.mktemp("streams"))]
    results = run("four_hosts", ["profile"], ["disagree"], ["agree"], data, training)
    results[0]["files"] = sorted(str(path.relative_to(folder)) for path in folder.glob("*/**/*"))
    return results


@pytest.fixture(scope="module")
def resumed(four_hosts, folder):
    """Two hosts, with no operator, another mesh, and other initial weights."""
    training = ["training", str(folder), {"fsdp": 4, "tensor": 4}, 1]
    return run("resumed", training, ["plain", str(folder)], variables=ssh_loop)


@pytest.fixture(scope="module")
def two_slices():
    return run("two_slices")


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    return run("v3", ["accidents", str(tmp_path_factory.mktemp("accidents"))])


@pytest.fixture(scope="module")
def jax_rows():
    mesh = spmd.jax.make_mesh({"data": 1}, devices=jax.devices()[:1])
    loader = spmd.jax.Loader(np.arange(LENGTH), mesh, BATCH_SIZE, shuffle=True, seed=SEED)
    return [np.where(mask, np.array(rows, object), None).tolist() for _, rows, mask in loader]


def feeding(request, start, mesh):
    return [host["feeding"][mesh] for host in request.getfixturevalue(start)]


@pytest.mark.parametrize("start", FEEDS)
def test_ranks_in_the_cpu_group_are_the_runtimes_though_its_first_is_not_host_0(request, start):
    results = request.getfixturevalue(start)
    assert results[0]["process"] == len(results) - 1
    for host in results:
        assert (host["rank"], host["backend"], host["spmd"]) == (host["process"], "gloo", True)
        assert host["by_rank"] == list(range(len(results)))


@pytest.mark.parametrize(("start", "mesh"), MESHES)
def test_the_mesh_is_the_one_that_jax_gets(request, start, mesh):
    accelerator, slices, meshes = FEEDS[start]
    devices = devices_of(accelerator, slices=slices)
    ids = spmd.jax.make_mesh(meshes[mesh][0], devices=devices).device_ids
    without_gaps = np.searchsorted(np.sort(ids, axis=None), ids).tolist()
    assert all(host["mesh"] == without_gaps for host in feeding(request, start, mesh))


@pytest.mark.parametrize(("start", "mesh"), MESHES)
def test_a_loader_gives_exactly_the_rows_that_jax_sees(request, start, mesh, jax_rows):
    assert all(host["loaded"] == jax_rows for host in feeding(request, start, mesh))


@pytest.mark.parametrize(("start", "mesh"), MESHES)
def test_a_host_reads_only_its_data_shards_rows_and_each_once(request, start, mesh, jax_rows):
    read = {}
    for host in feeding(request, start, mesh):
        index, count = host["shard"]
        assert read.setdefault(index, host["read"]) == host["read"]
        assert len(set(host["read"]) & set(jax_rows[0])) == BATCH_SIZE // count
    assert len(read) == count > 1
    assert sorted(number for numbers in read.values() for number in numbers) == list(range(LENGTH))


@pytest.mark.parametrize(("start", "mesh"), MESHES)
def test_feed_delivers_every_example_of_the_hosts_dataloaders_once(request, start, mesh):
    first, *others = (host["fed"] for host in feeding(request, start, mesh))
    assert all(other == first for other in others)
    assert [len(rows) for rows in first] == [BATCH_SIZE] * 3
    assert sorted(row for rows in first for row in rows if row is not None) == list(range(LENGTH))


def test_a_device_holds_only_its_tile(four_hosts):
    tiles = {mesh: seen["tile"] for mesh, seen in four_hosts[0]["feeding"].items()}
    assert tiles == {
        "one axis": [2, 8],
        "data x tensor": [16, 8],
        "a split sequence": [8, 2],
        "two batch axes": [4, 8],
    }


def test_hosts_with_different_datasets_all_raise(four_hosts):
    for host in four_hosts:
        assert host["disagreement"].startswith(
            "DisagreementError: hosts disagree on dataset length"
        )


def test_fsdp_on_four_hosts_has_plain_pytorchs_losses(four_hosts, resumed):
    plain = resumed[0]["plain_losses"]
    assert plain[-1] < 0.5 * plain[0]
    for host in four_hosts:
        assert list(host["losses"].values()) == pytest.approx(plain[:5], rel=1e-4)


def test_sigterm_on_one_host_makes_all_save_that_step_each_its_own_shards(four_hosts):
    assert all(list(host["losses"]) == list("01234") for host in four_hosts)
    of_a_step = ["commit.json", "outline.pt", "spmd-notes.json", "tensors", "tensors/.metadata"]
    of_a_step += [f"tensors/__{rank}_0.distcp" for rank in range(4)]
    assert four_hosts[0]["files"] == [f"{step}/{name}" for step in (3, 4) for name in of_a_step]


def test_a_run_saved_on_four_hosts_goes_on_unbroken_on_two(resumed):
    unbroken = {str(step): loss for step, loss in enumerate(resumed[0]["plain_losses"]) if step > 4}
    assert len(resumed) == 2
    for host in resumed:
        assert host["losses"] == pytest.approx(unbroken, rel=1e-4)


def test_the_optimizers_state_is_sharded_before_and_after_a_resume(four_hosts, resumed):
    assert (four_hosts[0]["moment_tile"], resumed[0]["moment_tile"]) == ([2, 32], [8, 32])


def test_the_plain_state_dict_loads_into_the_unwrapped_model_with_the_trained_weights(resumed):
    assert resumed[0]["export_error"] < 1e-3


class TestAgreeing(AgreeingClaims):
    @pytest.fixture
    def agreed(self, four_hosts):
        return four_hosts

    def test_a_host_that_waits_in_pytorch_s_store_still_answers_an_alarm(self, agreed):
        (check,) = {host["stopped_beside_a_new_group"] for host in agreed}
        assert check >= 1


class TestAccidents(AccidentClaims):
    @pytest.fixture
    def results(self, v3):
        return v3


def test_each_host_gets_its_own_random_seed_back(v3):
    assert all(saved == restored for saved, restored in (host["seeds"] for host in v3))
    assert len({host["seeds"][0] for host in v3}) == len(v3)


def outputs_of_failing(arguments, accelerator, **options):
    with hosts.started(arguments, accelerator, **options) as running:
        assert [host.process.wait() for host in running] == [1] * len(running)
        return [host.output for host in running]


def test_two_separate_v3_8s_are_refused_as_one_mesh():
    for output in outputs_of_failing(command(), "v3-8", copies=2):
        assert "the job's 2 processes do not form one mesh" in output


def test_with_no_supervisor_a_hosts_exception_ends_the_hosts_that_wait_for_it():
    waiting, failed = outputs_of_failing(command(["raise_on", 0]), "v4-16", variables=ssh_loop)
    assert "KeyError: 'no such file'" in failed
    assert "PeerError: process 1 on " in waiting
    assert waiting.rstrip().endswith("failed: KeyError: 'no such file'")


@pytest.mark.parametrize("rank", [0, 1], ids=["another host", "the store's host"])
def test_with_no_supervisor_a_hosts_exception_ends_the_hosts_that_are_in_a_step(rank, tmp_path):
    program = ["raise_in_a_step", str(tmp_path), rank]
    outputs = outputs_of_failing(command(program), "v4-16", variables=ssh_loop)
    assert sorted("PeerError: " in output for output in outputs) == [False, True]


def test_a_host_that_ends_well_with_its_checkpointer_open_fails_no_other(tmp_path):
    assert hosts.run(command(["outlast_the_store", str(tmp_path)]), "v4-16") == [{}, {}]


def test_hosts_meet_behind_a_proxy_which_the_script_still_uses():
    """The stand-in for libtpu speaks gRPC between the hosts, as libtpu does."""
    with proxy.serving() as server:

        def variables(*place):
            return launcher.spmdjob_variables(*place) | server.variables

        code = f"import spmd.torch; spmd.torch.init(); {proxy.FETCH}"
        with hosts.started(["-c", code], "v4-16", variables=variables) as running:
            launcher.wait_until(lambda: server.served_only_the_scripts(2), running)
            launcher.wait_for_success(running)


def test_the_wait_for_a_host_that_never_comes_is_as_long_as_was_allowed():
    def variables(host, count, port):
        return launcher.spmdjob_variables(0, 2, port) | {"SPMD_MEETING_SECONDS": "1"}

    [output] = outputs_of_failing(command(), "v4-8", variables=variables)
    assert re.search(r"within 1 s \(Timed out after \d\d? seconds", output), output


def test_processes_that_torchrun_has_numbered_do_not_each_train_alone():
    numbered = {"WORLD_SIZE": "2", "RANK": "0"}
    [output] = outputs_of_failing(command(), "v4-8", variables=lambda *_: numbered)
    assert "WORLD_SIZE is 2, but spmd.torch.init() found no other host" in output


def test_a_spawned_worker_stays_on_the_cpu_and_joins_nothing():
    results = hosts.run(["-m", "tests.pytorch.programs.spawning"], "v4-16")
    assert results == [{"own": "TPU", "on_cpu": True, "processes": 1}] * 2


def test_every_host_gathers_each_example_s_result_and_text_in_order(four_hosts):
    assert [host["gathered"] for host in four_hosts] == [[real_data.gathered()] * 2] * 4


def test_streams_of_uneven_lengths_each_resume_where_they_were(four_hosts):
    assert [host["resumed_streams"] for host in four_hosts] == [real_data.unbroken(4)] * 4


def test_the_profiler_traces_each_host(four_hosts):
    assert [host["traced"] for host in four_hosts] == [True] * 4
