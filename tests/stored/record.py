"""Write this release's samples to a new folder: `python -m tests.stored.record FOLDER`.

The programs are given as `python -c`, so that no traceback holds a path.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from spmd_supervisor.protocol import wire
from spmdjob.api.revision import revision
from spmdjob.cluster.keys import job_secret
from tests.jobs import env, manifest, mesh, script
from tests.pytorch.hosts import PYTHON as TORCH_PYTHON
from tests.stored import surface
from tests.supervisor.conftest import CREDENTIALS, Connection, Supervised
from tests.testcluster.layout import ROOT
from tests.unit.rig import Rig

# PyTorch writes the folder's path into the checkpoint, so this one says nothing of the machine.
CHECKPOINTS = Path("/tmp/spmdjob-sample")

FAILS_AND_RESUMES = script("""
    for step in range(4 * attempt, 4 * attempt + 8):
        print(f"step {step}")
        time.sleep(1)
    if (host, attempt) == (1, 0): raise ValueError("record 4711 has no label")
    if (host, attempt) == (0, 1): os.kill(os.getpid(), signal.SIGKILL)
    if attempt < 2: forever()
""")

CONVERSES = script("""
    print("step 1"); time.sleep(0.3); print("step 2")
    if attempt == 0:
        until("fail")
        raise KeyError("label")
""")

JAX = script("""
    import jax, jax.numpy as jnp, numpy as np
    from jax.sharding import NamedSharding, PartitionSpec as P
    from spmd.jax import Checkpointer, Loader, make_mesh
    mesh = make_mesh()
    weights = jax.device_put(np.zeros((4, 2), np.float32), NamedSharding(mesh, P("data")))
    add = jax.jit(lambda weights, rows: weights + rows[:, None] * jnp.array([1, 0.5]))
    with Checkpointer() as checkpoints:
        for step, rows, _ in Loader(np.arange(10), mesh, 4, shuffle=True, seed=7, epochs=None):
            weights = add(weights, rows)
            state = {"weights": weights, "half": jnp.full(2, 1.5, jnp.bfloat16), "count": step + 1}
            checkpoints.save(step, state | {"key": jax.random.key(5), "losses": (np.ones(2), 0.25)})
            if step == 3: break
""")

TORCH = script("""
    import torch, torch_xla.distributed.spmd as xs
    from spmd.torch import Checkpointer, Loader, make_mesh
    mesh = make_mesh()
    model = torch.nn.Linear(2, 4, bias=False).to("xla")
    torch.nn.init.zeros_(model.weight)
    xs.mark_sharding(model.weight, mesh, ("data", None))
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    with Checkpointer() as checkpoints:
        for step, rows, _ in Loader(torch.arange(10), mesh, 4, shuffle=True, seed=7, epochs=None):
            (model(torch.tensor([1, 0.5], device="xla")) * -rows).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            checkpoints.save(step, {"model": model, "optimizer": optimizer, "count": step + 1})
            if step == 3: break
""")


def run_locally(job, python=sys.executable):
    programs = Path(python).parent
    return subprocess.run(
        [programs / "spmdjob", "run", "-", "--local", "--json"],
        input=json.dumps(job),
        env=os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout


def finished_job():
    job = manifest(
        "sample",
        hosts=2,
        devicesPerHost=2,
        command=FAILS_AND_RESUMES,
        env=env(RATE="0.1"),
        mesh=mesh(data=-1, model=2),
        checkpointDir="checkpoints",
        restart={"maxRestarts": 2, "fatalExitCodes": [42]},
        progress={"stepPattern": r"step (\d+)", "timeoutSeconds": 600},
        startTimeoutSeconds=900,
        activeDeadlineSeconds=3600,
        ttlSecondsAfterFinished=86400,
    )
    return run_locally(job)


def restarting_job():
    """The operator's own decisions, about hosts that are made up."""
    rig = Rig(
        env=env(RATE="0.1"),
        mesh=mesh(data=(2, 2), fsdp=-1),
        capacity={"spot": True},
        template={"spec": {"serviceAccountName": "trainer"}},
    )
    rig.step(40)
    rig.decide(after=60)
    rig.fail(3, "ValueError: record 4711 has no label", detail="Traceback (most recent call last)")
    rig.decide(after=1)
    sample = {"revision": revision(rig.job.spec), "secret": job_secret(b"key", "uid")}
    return json.dumps({"job": rig.job.to_json(), **sample}, indent=2) + "\n"


class Tapped(Connection):
    """Keeps each order, and the reports that were waited for."""

    def __init__(self, port):
        super().__init__(port)
        self.said = [wire.Challenge([wire.VERSION], self.nonce)]
        welcome = wire.decode(wire.Welcome, self.answer())
        self.said.append(welcome)

    def send(self, message):
        self.said.append(message)
        super().send(message)

    def report(self, **fields):
        self.said.append(super().report(**fields))


def conversation():
    with tempfile.TemporaryDirectory() as folder:
        supervised = Supervised(Path(folder), CONVERSES, sys.executable, {}, None)
        with supervised.process:
            link = Tapped(supervised.port)
            run = {"coordinator": "127.0.0.1:20000", "step_pattern": r"step (\d+)"}
            run["addresses"] = {"localhost": "127.0.0.1"}
            link.report(state=wire.IDLE)
            link.send(wire.Order(0, wire.RUN, **run))
            link.report(step=2)
            link.send(wire.Order(0, wire.RUN, stacks_request=1, **run))
            link.report(stacks_request=1)
            Path(folder, "fail").touch()
            link.report(attempt=0, state=wire.IDLE)
            link.send(wire.Order(0, wire.STOP, grace_seconds=30))
            link.send(wire.Order(1, wire.RUN, **run))
            link.report(attempt=1, succeeded=True)
            link.send(wire.Order(1, wire.EXIT))
    lines = [f"Credentials {json.dumps(vars(CREDENTIALS))}\n"]
    lines += [f"{type(message).__name__} {wire.encode(message).decode()}" for message in link.said]
    return "".join(lines)


def checkpoint(destination, python, **spec):
    CHECKPOINTS.mkdir()
    try:
        run_locally(manifest(checkpointDir=str(CHECKPOINTS), **spec), python)
        shutil.copytree(CHECKPOINTS, destination)
    finally:
        shutil.rmtree(CHECKPOINTS)


def torch_names():
    program = "from tests.stored.surface import *; print(*python_names('spmd.torch'), sep='\\n')"
    environment = os.environ | {"PJRT_DEVICE": "CPU"}
    return subprocess.check_output([TORCH_PYTHON, "-c", program], env=environment, text=True)


def main(folder):
    folder.mkdir()  # It fails for a release that has its samples.
    (folder / "finished.json").write_text(finished_job())
    (folder / "restarting.json").write_text(restarting_job())
    (folder / "wire.txt").write_text(conversation())
    (folder / "names.txt").write_text("".join(f"{name}\n" for name in surface.names()))
    (folder / "torch-names.txt").write_text(torch_names())
    shutil.copy(ROOT / "charts/spmdjob/values.yaml", folder)
    checkpoint(folder / "jax", sys.executable, hosts=2, command=JAX)
    checkpoint(folder / "torch", TORCH_PYTHON, devicesPerHost=4, command=TORCH)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
