"""The job of each page on moving in runs a script that knows only the other system's variables."""

import textwrap

import pytest

from tests import pages
from tests.runtime.launcher import free_port
from tests.supervisor.standbys import HAS_A_STANDBY

pytestmark = pytest.mark.slow

BEGINNING = """
import os, socket, sys, time
import jax
from jax.experimental.multihost_utils import process_allgather
has_failed = os.path.exists("failed")
"""
# The first attempt fails, once each host has a standby.
END = """
place = jax.process_index()
os.write(1, f"step {2 * has_failed}\\n".encode())
os.write(1, f"gathered {process_allgather(place)} after a failure: {has_failed}\\n".encode())
if not has_failed:
    os.write(1, b"step 1\\n")
    while not has_a_standby(): time.sleep(0.5)
    process_allgather(place)
    if place == 1:
        open("failed", "w").close()
        raise RuntimeError("told to")
    time.sleep(600)
"""


@pytest.fixture
def restarts_warm(run, tmp_path):
    def check(spec, flags, joining):
        text = HAS_A_STANDBY + BEGINNING + textwrap.dedent(joining) + END
        (tmp_path / "train.py").write_text(text)
        job = run(*flags, **spec, progress={"stepPattern": r"step (\d+)"})
        status = job.ends(0)
        assert [one["summary"] for one in status["failures"]] == ["RuntimeError: told to"]
        assert status["attempts"][-1]["start"] == "Warm", status["attempts"]
        assert job.log.count("gathered [0 1] after a failure: True") == 2

    return check


def test_a_jobsets_script_runs_and_restarts_warm(restarts_warm):
    joining = """
        pods, env = int(os.environ["PODS_PER_JOB"]), os.environ
        jax.distributed.initialize(
            sys.argv[1].removeprefix("--coordinator="),
            num_processes=int(env["JOBS"]) * pods,
            process_id=int(env["JOB_INDEX"]) * pods + int(env["JOB_COMPLETION_INDEX"]),
        )
    """
    restarts_warm(pages.manifest_on("from-jobset.md")["spec"], ["--hosts=1"], joining)


def test_a_jaxjobs_script_runs_and_restarts_warm(restarts_warm):
    joining = """
        host, port = os.environ["COORDINATOR_ADDRESS"], int(os.environ["COORDINATOR_PORT"])
        count, index = int(os.environ["NUM_PROCESSES"]), int(os.environ["PROCESS_ID"])
        jax.distributed.initialize(f"{host}:{port}", count, index)
    """
    restarts_warm(pages.manifest_on("from-kubeflow.md")["spec"], [], joining)


def test_xpks_scripts_run_and_restart_warm(restarts_warm):
    """First as on CPUs, with a fixed port. Then one host joins as on GPUs, and one as on TPUs."""
    joining = f"""
        env = os.environ
        address = socket.gethostbyname(env["JAX_COORDINATOR_ADDRESS"])
        if not has_failed:
            before = int(env["JOB_INDEX"]) * int(env["PROCESSES_IN_JOB"])
            index = before + int(env["JOB_COMPLETION_INDEX"])
            address += ":{free_port()}"
            jax.distributed.initialize(address, int(env["JAX_PROCESS_COUNT"]), index)
        elif env["NODE_RANK"] == "1":
            address += ":" + env["JAX_COORDINATOR_PORT"]
            jax.distributed.initialize(address, int(env["NNODES"]), int(env["NODE_RANK"]))
        else:
            jax.distributed.initialize()
    """
    spec = pages.manifest_on("from-xpk.md")["spec"]
    added = {one["name"]: one for part in pages.added_variables("from-xpk.md") for one in part}
    restarts_warm(spec | {"env": [*spec["env"], *added.values()]}, ["--hosts=1"], joining)
