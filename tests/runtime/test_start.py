"""`init()` in real processes, with no operator and no start-up hook."""

import pytest

from tests import proxy
from tests.runtime.launcher import (
    outputs,
    run,
    spmdjob_variables,
    started,
    wait_for_success,
    wait_until,
)

pytestmark = pytest.mark.slow

START = ("-m", "tests.runtime.programs.starting")


def slurm(process, count, port):
    return {
        "SLURM_JOB_ID": "77",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURM_STEP_NUM_TASKS": str(count),
        "SLURM_PROCID": str(process),
        "JAX_COORDINATOR_PORT": str(port),
    }


def tpu_vms(process, count, port):
    return {
        "TPU_WORKER_HOSTNAMES": ",".join(["127.0.0.1"] * count),
        "TPU_WORKER_ID": str(process),
        "JAX_COORDINATOR_PORT": str(port),
    }


@pytest.mark.parametrize("variables", [slurm, tpu_vms])
def test_hosts_meet_under_other_launchers(variables):
    hosts = run([*START, "init", "gather"], 2, devices=2, variables=variables)
    assert hosts == [{"devices": 4, "ranks": [0, 1]}] * 2


def test_a_process_alone_may_call_anything_in_any_order():
    actions = ["touch", "init", "bare", "init", "gather"]
    assert run([*START, *actions], 1, variables=lambda *_: {}) == [{"devices": 1, "ranks": [0]}]


def test_init_may_follow_the_script_s_own_call():
    hosts = run([*START, "own", "init", "gather", "worker"], 2)
    assert [(host["ranks"], host["worker"]) for host in hosts] == [([0, 1], [1, "cpu"])] * 2


def by_hand(process, count, port):
    return {"MY_ADDRESS": f"127.0.0.1:{port}", "MY_RANK": str(process)}


@pytest.mark.parametrize("call", ["address-argument", "address-variable"])
def test_the_script_s_own_call_is_honoured_after_init_found_no_launcher(call):
    hosts = run([*START, "init", call, "gather", "worker"], 2, variables=by_hand)
    assert [(host["ranks"], host["worker"]) for host in hosts] == [([0, 1], [1, "cpu"])] * 2


@pytest.mark.parametrize(
    ("actions", "environment", "words"),
    [
        (["gather", "address-argument"], {}, "one of 2 processes, but JAX has already started"),
        (["init", "no-address"], {}, "coordinator_address should be defined"),
        (["init", "bare"], {"JOB_COMPLETION_INDEX": "1"}, "each pod would train alone"),
    ],
    ids=["too late", "no address", "an Indexed Job"],
)
def test_an_own_call_that_cannot_be_honoured_is_refused(actions, environment, words):
    with started([*START, *actions], 1, variables=by_hand, environment=environment) as [host]:
        assert host.process.wait() == 1
        assert words in host.output


def test_an_own_call_for_another_number_of_processes_than_have_met_is_refused():
    with started([*START, "init", "three"], 2) as hosts:
        assert hosts[0].process.wait() != 0
        assert any("asks for 3 processes, but" in host.output for host in hosts)


def test_hosts_meet_behind_a_proxy_which_the_script_still_uses():
    actions = [*START, "init", "gather", "fetch"]
    with proxy.serving() as server, started(actions, 2, environment=server.variables) as hosts:
        wait_until(lambda: server.served_only_the_scripts(2), hosts)
        wait_for_success(hosts)


@pytest.fixture(scope="module")
def hosts():
    return run([*START, "accelerator", "gather", "init", "own", "bare", "sockets", "worker"], 2)


def test_make_mesh_joins_the_job_and_later_calls_do_no_harm(hosts):
    assert [host["ranks"] for host in hosts] == [[0, 1]] * 2


def test_a_job_on_loopback_opens_no_other_address(hosts):
    assert [host["addresses"] for host in hosts] == [["127.0.0.1"]] * 2


def test_collectives_go_by_the_address_that_a_host_is_told_and_not_by_its_name():
    def machines(process, count, port):
        told = {"SPMD_COORDINATOR": f"127.0.0.2:{port}"}
        told["SPMD_HOST_ADDRESS"] = f"127.0.0.{2 + process}"
        return spmdjob_variables(process, count, port) | told

    _, second = run([*START, "init", "gather", "sockets"], 2, variables=machines)
    assert second["ranks"] == [0, 1]
    assert "127.0.0.3" in second["addresses"]


def test_a_loader_s_worker_stays_on_cpu_and_out_of_the_job(hosts):
    assert [host["worker"] for host in hosts] == [[1, "cpu"]] * 2


def test_a_late_init_says_that_something_has_already_used_jax():
    with started([*START, "touch", "init"], 1, environment={"SPMD_NUM_PROCESSES": "2"}) as [host]:
        assert host.process.wait() == 1
        assert "one of 2 processes, but JAX has already started alone" in host.output


def test_a_host_that_raises_exits_with_1_while_its_peer_still_runs():
    with started([*START, "init", "fail"], 2) as hosts:
        assert hosts[1].process.wait() == 1
        assert "ZeroDivisionError: only here" in hosts[1].output


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("spmd, spmd.layout.axes", "numpy"),
        (
            "spmd.rows.loader, spmd.rows.feed, spmd.layout.mesh, spmd.checkpoints.checkpointer",
            "jax",
        ),
        ("spmd.jax", "orbax"),
    ],
)
def test_an_import_loads_only_what_it_needs(modules, absent):
    [output] = outputs(["-c", f"import sys, {modules}; print({absent!r} in sys.modules)"], 1)
    assert output.split()[-1] == "False"


def test_a_program_may_end_in_the_middle_of_a_loop():
    code = "from spmd.jax import *; next(held := iter(Loader(range(99), make_mesh(), 2)))"
    assert outputs(["-c", code], 1) == [""]


def test_a_checkpointer_without_orbax_says_what_to_install():
    code = "import sys, spmd.jax; sys.modules['orbax'] = None; spmd.jax.Checkpointer('unused')"
    with started(["-c", code], 1) as [host]:
        assert host.process.wait() == 1
        assert "run `pip install orbax-checkpoint`" in host.output


RUNS_AHEAD = """
import os, jax, numpy as np
from spmd.jax import Loader, make_mesh
if hasattr(os, "sched_setaffinity"): os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
[(_, x, _)] = Loader(np.ones((512, 256), np.float32), make_mesh(), 512)
step, w = jax.jit(lambda w, x: (x.T @ (x @ w)) / x.size), np.ones(256, np.float32)
for _ in range(200): w = step(w, x)
print("ended with", w[0])
"""


def test_a_loop_that_reads_no_result_does_not_deadlock_on_more_devices_than_cores():
    assert "ended with 1.0" in outputs(["-c", RUNS_AHEAD], 1, devices=4)[0]
