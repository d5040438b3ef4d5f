"""Scripts on several hosts, as `spmdjob run --local` starts them. Two jobs serve all the tests."""

import json
import re

import pytest

from tests.jobs import env, is_alive, manifest
from tests.pytorch.inside.test_local_mode import run
from tests.supervisor.standbys import HAS_A_STANDBY

TRAINS = """
import signal, sys, torch, torch_xla, psutil
from spmd.torch import Checkpointer, Loader, make_mesh
mesh, rank, attempt = make_mesh(), torch.distributed.get_rank(), int(os.environ["SPMD_ATTEMPT"])
(sidecar,) = psutil.Process().children()
print("sidecar", sidecar.pid)
state = {"sum": torch.zeros(2, device="xla")}
with Checkpointer("checkpoints", every=1000, snapshot_every=1) as checkpoints:
    state, start = checkpoints.restore(state)
    rows = torch.arange(96.0).reshape(48, 2)
    for step, batch, _ in Loader(rows, mesh, 12, start_step=start):
        state["sum"] += batch.sum(0)
        torch_xla.sync()
        print("attempt", attempt, "step", step, state["sum"].tolist())
        checkpoints.save(step, state)
        if (attempt, step) == (0, 2):
            while not has_a_standby(): time.sleep(0.05)
            torch.distributed.barrier()
            if rank == 0: os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(1000)

def memory_after(programs):
    for size in programs:
        (torch.ones(2**20).to("xla") * torch.ones(size, device="xla").sum()).sum().item()
    return psutil.Process().memory_info().rss + sidecar.memory_info().rss
before = memory_after([2] * 10)
print("grew by", (memory_after([2] * 50) - before) // 2**20, "MiB")

(torch.full([3], float(rank)).to("xla") * 2).cpu()  # unequal
loss, state["sum"] = batch.sum(), state["sum"] + 1
if rank == 0: print(loss.item())  # alone
torch_xla.sync()  # the others
"""
SCRIPT = HAS_A_STANDBY + "import time\n" + TRAINS


def line_of(comment):
    return 1 + SCRIPT[: SCRIPT.index(f"# {comment}\n")].count("\n")


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "train.py").write_text(SCRIPT)
    job = manifest(hosts=2, devicesPerHost=3, restart={"fatalExitCodes": [1]})
    code, output = run(folder, job, "--json")
    assert code == 1, output
    return json.JSONDecoder().raw_decode(output)[0]["status"], output


def test_a_killed_host_is_blamed_and_all_go_on_warm_from_their_snapshots(ended):
    status, output = ended
    killed = status["failures"][0]
    assert (killed["host"], killed["summary"]) == (1, "killed by signal SIGKILL"), output
    assert (status["attempts"][1]["start"], status["attempts"][1]["resumedFrom"]) == (
        "Warm",
        "Snapshot",
    )
    assert output.count("attempt 1 step 3 [2256.0, 2304.0]") == 2


def test_no_sidecar_outlives_its_host(ended):
    sidecars = re.findall(r"\| sidecar (\d+)", ended[1])
    assert len(sidecars) == 4
    assert not any(map(is_alive, sidecars))


def test_memory_does_not_grow_with_the_steps(ended):
    """Each of the 50 has 4 MiB on each of three devices."""
    growths = re.findall(r"grew by (-?\d+) MiB", ended[1])
    assert len(growths) == 2
    assert max(map(int, growths)) < 150


def test_a_value_that_is_read_on_one_host_fails_the_job_with_the_hosts_and_their_lines(ended):
    summary = ended[0]["failures"][-1]["summary"]
    assert f"job-0-0 (rank 1) runs a program at train.py:{line_of('the others')}" in summary
    assert f"job-0-1 (rank 0) runs another program at train.py:{line_of('alone')}" in summary


def test_a_tensor_that_should_be_the_same_on_all_hosts_and_is_not_gets_one_warning(ended):
    (warning,) = re.findall(r"spmdjob: in the program at .*", ended[1])
    assert f"train.py:{line_of('unequal')}, a float32[3] tensor is not sharded" in warning


PLAIN = """\
import threading, torch, torch_xla, torch_xla.distributed.spmd as xs, torch_xla.runtime as xr
xr.initialize_cache("programs")
rows = torch.arange(8.0).to("xla")
xs.mark_sharding(rows, xs.HybridMesh(ici_mesh_shape=(8,), axis_names=("data",)), ("data",))
print("step 0")
print("step 1 on", xr.process_count(), "hosts at", xr.get_master_ip(), "sum", rows.sum().item())
if xr.host_index() == 1: threading.Event().wait()
rows.mean().item()
"""


def test_a_script_without_spmd_is_joined_too_and_its_stall_has_each_host_s_line(tmp_path):
    (tmp_path / "train.py").write_text(PLAIN)
    progress = {"stepPattern": r"step (\d+)", "timeoutSeconds": 2}
    job = manifest(accelerator="v4-16", env=env(XLA_USE_SPMD="1"), progress=progress)
    job["spec"]["restart"] = {"maxRestarts": 0, "standby": False}
    code, output = run(tmp_path, job)
    assert (code, output.count("step 1 on 2 hosts at 127.0.0.1 sum 28.0")) == (1, 2), output
    assert "stalled" in output
    assert {"7", "8"} <= set(re.findall(r'train\.py(?::|", line )(\d+)', output)), output
