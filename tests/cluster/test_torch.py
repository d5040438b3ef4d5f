"""PyTorch/XLA through the operator, in its own image."""

import json
import os
import sys
from pathlib import Path

from spmd.bridge.building import built_plugin
from spmd.bridge.setting import Setting
from tests.jobs import env, mesh
from tests.testcluster import images
from tests.testcluster.commands import run
from tests.testcluster.layout import ROOT

TRAIN = """
import json, os, torch
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
from spmd.torch import Checkpointer, Loader, init, make_mesh

os.environ["SPMD_BRIDGE"] = os.environ["BRIDGE"]  # A manifest may not set it.
init()
mesh = make_mesh()
torch.manual_seed(0)
rows = torch.randn(64, 8)
model = SpmdFullyShardedDataParallel(torch.nn.Linear(8, 8), mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), 1.0)
losses = []
with Checkpointer() as checkpoints:
    for step, batch, _ in Loader(rows, mesh, 16, epochs=2, num_workers=1):
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpoints.save(step, {"model": model})
        losses.append(loss.item())
seen = {"losses": losses, "rank": torch.distributed.get_rank(), "devices": int(mesh.size())}
with open(os.environ["SPMD_PROCESS_ID"] + ".json", "w") as file:
    json.dump(seen, file)
"""


def lend_the_bridge(folder):
    """The image has no TPU, JAX or compiler, so the built plugin and JAX go in `folder`."""
    built_plugin(os.environ | {"XDG_CACHE_HOME": str(folder)})
    install = ["pip", "install", "--python-version=3.12", f"--target={folder}", "--no-deps"]
    install += ["jax", "jaxlib", "opt-einsum"]
    run(
        Path(sys.executable).with_name("uv"),
        *install,
        f"--constraints={ROOT}/constraints/torch.txt",
    )


def test_fsdp_trains_and_saves_on_two_hosts(namespace):
    lend_the_bridge(namespace.folder / "bridge")
    job = namespace.submit(
        "torch",
        image=images.TORCH_XLA,
        hosts=2,
        devicesPerHost=4,
        mesh=mesh(fsdp=-1),
        checkpointDir="/shared/checkpoints",
        restart={"maxRestarts": 0},
        command=["python", "-c", TRAIN],
        env=env(
            BRIDGE=Setting("v4-16", None, 1, 2, 4, address="torch-0-0.torch:9000").encode(),
            PYTHONPATH="/shared/bridge",
            XDG_CACHE_HOME="/shared/bridge",
        ),
    )
    assert job.reaches("Succeeded")["step"] == 7

    first, second = (json.loads((namespace.folder / f"{host}.json").read_text()) for host in (0, 1))
    assert (first["rank"], second["rank"], first["devices"]) == (1, 0, 8)
    assert first["losses"] == second["losses"]
    assert first["losses"][-1] < 0.2 * first["losses"][0]
    saved = namespace.folder / "checkpoints" / "7"
    assert (saved / "commit.json").exists()
    assert len(list(saved.glob("tensors/*.distcp"))) == 2
