"""Separate machines train one model. They know each other by other addresses than the laptop."""

import json
import re
import subprocess

import pytest

from tests.gcloud import Gcloud
from tests.jobs import eventually, losses, manifest
from tests.pages import blocks
from tests.pytorch.hosts import obstacle_to_torch
from tests.runtime.launcher import clean_environment
from tests.sshhosts import JAX_PYTHON, TORCH_PYTHON

pytestmark = pytest.mark.slow


def code(rig, job, script):
    """The laptop's folder."""
    (folder := rig.laptop.home / "code").mkdir()
    (folder / "job.yaml").write_text(job)
    (folder / "train.py").write_text(script)
    return folder


def as_tpu_vms(rig, folder):
    """Makes the hosts the guide's VMs, and returns a PATH on which gcloud is a stand-in."""
    gcloud = Gcloud(folder)
    for name, host in zip("ab", rig.hosts, strict=True):
        gcloud.add(name, [(host.address, host.laptop_address)])
        (host.home / "venv").symlink_to(TORCH_PYTHON.parents[1])
    return gcloud.path("ssh", "spmdjob")


@pytest.mark.skipif(obstacle_to_torch() is not None, reason=str(obstacle_to_torch()))
def test_the_guides_two_vms_end_with_the_same_weights_and_the_losses_of_one(rig, tmp_path):
    [job], [script] = blocks("v3-8.md", "yaml"), blocks("v3-8.md", "python")
    folder = code(rig, job, script)
    changes = [
        "env=[{name: PJRT_DEVICE, value: CPU}]",
        'command=[python, train.py, "21"]',
        f"checkpointDir={rig.shared}/lm",
        "restart={maxRestarts: 0, standby: false}",
        "minSlices=2",
    ]
    options = [word for change in changes for word in ("--set", change)]
    [shown] = [block for block in blocks("v3-8.md", "sh") if "--tpu-vm" in block]
    path = as_tpu_vms(rig, tmp_path / "gcloud")
    both = rig.laptop.run("env", f"PATH={path}", *shown.split(), *options, cwd=folder)
    output = both.stdout + both.stderr
    assert both.returncode == 0, output
    checksums = dict(re.findall(r"island (\d) ends with checksum (\w+)", output))
    assert checksums["0"] == checksums["1"]

    variables = {"PJRT_DEVICE": "CPU", "SPMD_CHECKPOINT_DIR": str(tmp_path / "plain")}
    command = [TORCH_PYTHON, folder / "train.py", "21"]
    plain = losses(subprocess.check_output(command, env=clean_environment() | variables, text=True))
    assert plain[20] < plain[0] - 1
    assert losses(output) == pytest.approx(plain, abs=2e-4)


# Each step adds the mean of the live islands' numbers, so the weights tell who took part.
COUNTS = """\
import os, pathlib, time
import jax, numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from spmd.jax import Checkpointer, Loader, init, make_mesh, mean_over_islands, this_island

init()
mesh, island = make_mesh(), this_island().index
shared = pathlib.Path(os.environ["SPMD_CHECKPOINT_DIR"]).parent
name = f"{island}-{os.environ['SPMD_ATTEMPT']}"

def filled(value):
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    return jax.make_array_from_callback((2,), sharding, lambda _: np.float32([value]))

with Checkpointer(every=10**6) as checkpoints:
    weights, start = checkpoints.restore(filled(0))
    for step, _, _ in Loader(range(4), mesh, 4, epochs=None, start_step=start):
        change, ends = mean_over_islands((filled(1 + island), filled((shared / "end").exists())))
        weights += change
        checkpoints.save(step, weights)
        (shared / f"{name} trained with {this_island().live}").touch()
        if ends.max():
            break
        time.sleep(0.05)
line = f"process {jax.process_index()} of {name} ends at {step} with {weights.addressable_data(0)}"
os.write(1, f"{line}\\n".encode())
"""


def test_an_island_behind_nat_reboots_and_rejoins_uncharged_while_the_other_goes_on(rig):
    """It is the one that writes checkpoints, and has a process that listens away from its door."""
    hidden, _ = rig.hosts
    rig.put_behind_nat(hidden)
    rig.laptop.configure(hidden.name, HostName=hidden.public_address)
    job = manifest(
        slices=2,
        islands=True,
        minSlices=1,
        devicesPerHost=2,
        processesPerHost=2,
        checkpointDir=f"{rig.shared}/checkpoints",
        restart={"maxRestarts": 0, "standby": False},
    )
    folder, log = code(rig, json.dumps(job), COUNTS), rig.laptop.home / "log"
    with log.open("w") as errors:
        command = ["spmdjob", "run", "job.yaml", "--ssh", rig.names, "--code", ".", "--json"]
        command += ["--python", JAX_PYTHON]
        run = rig.laptop.start(*command, cwd=folder, stdout=subprocess.PIPE, stderr=errors)

    def await_mark(name):
        eventually(lambda: (rig.shared / name).exists() or run.poll(), explain=log.read_text)
        assert run.poll() is None, log.read_text()

    await_mark("1-0 trained with (0, 1)")
    (rig.shared / "1-0 trained with (1,)").unlink(missing_ok=True)  # It may have started first.
    hidden.reboot()
    await_mark("1-0 trained with (1,)")
    await_mark("0-1 trained with (0, 1)")
    (rig.shared / "end").touch()

    status = json.loads(run.communicate()[0])["status"]
    assert (run.returncode, status["restarts"]) == (0, 0), log.read_text()
    failures = [(f["kind"], f["reason"], f["node"]) for f in status["failures"]]
    assert failures == [("Infrastructure", "NodeLost", hidden.name)]
    endings = dict(re.findall(r"process (\d of \d-\d) ends at (.*)", log.read_text()))
    assert sorted(endings) == ["0 of 0-1", "0 of 1-0", "1 of 0-1", "1 of 1-0"]
    assert len(set(endings.values())) == 1
