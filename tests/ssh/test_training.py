"""Real JAX on two hosts, whose names lead only to their own loopback."""

import json

import pytest

from tests.jobs import env
from tests.ssh.user import brief
from tests.sshhosts import JAX_PYTHON
from tests.supervisor.standbys import HAS_A_STANDBY

TRAIN = """
import json, os, pathlib, time
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P
from spmd.jax import Checkpointer, Loader, make_mesh

attempt, host = int(os.environ["SPMD_ATTEMPT"]), int(os.environ["SPMD_PROCESS_ID"])
marks, mesh = pathlib.Path(os.environ["MARKS"]), make_mesh()
examples = np.random.default_rng(0).normal(size=(64, 8)).astype("f")

def initial(): return jnp.zeros((8, 8), device=NamedSharding(mesh, P("data")))
def batches(start): return Loader(examples, mesh, 16, shuffle=True, epochs=4, start_step=start)
def bits(weights): return np.asarray(weights.addressable_data(0)).tobytes().hex()

@jax.jit(out_shardings=NamedSharding(mesh, P("data")))
def train_step(weights, rows):
    return weights - 0.1 * jax.grad(lambda w: jnp.square(rows @ w - rows).mean())(weights)

with Checkpointer(every=1000, snapshot_every=1) as checkpoints:
    weights, start = checkpoints.restore(initial())
    for step, rows, _ in batches(start):
        weights = train_step(weights, rows).block_until_ready()
        if (attempt, step) == (0, 5):
            while not has_a_standby(): time.sleep(0.05)
            (marks / f"warm.{host}").touch()
            while len(list(marks.glob("warm.*"))) < 2: time.sleep(0.05)
            if host == 1: raise RuntimeError("a bad row")
        if (attempt, step) == (1, 11):
            (marks / "reboot").touch()
            time.sleep(600)
        checkpoints.save(step, weights)

undisturbed = initial()
for _, rows, _ in batches(0):
    undisturbed = train_step(undisturbed, rows).block_until_ready()
results = [bits(weights), bits(undisturbed), bits(initial())]
(marks / f"weights.{host}").write_text(json.dumps(results))
"""


@pytest.mark.slow
def test_a_crash_and_a_reboot_resume_from_memory_and_leave_the_weights_as_they_would_be(user):
    (user.folder / "code").mkdir()
    (user.folder / "code/train.py").write_text(HAS_A_STANDBY + TRAIN)
    spec = {"command": ["python", "train.py"], "checkpointDir": str(user.marks / "checkpoints")}
    flags = "--code", "code", "--python", JAX_PYTHON
    job = user.run(*flags, **spec, progress=..., env=env(JAX_PLATFORMS="cpu"))
    user.until(lambda: user.marked("reboot") or job.process.poll() is not None)
    user.hosts[0].reboot()

    status = job.ends(0).status
    causes = [("Workload", "Exception", "vm1"), ("Infrastructure", "NodeLost", "vm0")]
    assert ([brief(failure) for failure in status["failures"]], status["restarts"]) == (causes, 1)
    _, after_crash, after_reboot = status["attempts"]
    assert (after_crash["start"], after_crash["resumedFrom"]) == ("Warm", "Snapshot")
    assert (after_reboot["resumedFrom"], after_reboot["firstStep"] > 5) == ("PeerSnapshot", True)
    for host in range(2):
        weights, undisturbed, initial = json.loads((user.marks / f"weights.{host}").read_text())
        assert weights == undisturbed != initial
    user.sees_nothing_running()
