"""The pipeline example on two slices, with a kill, and then with another number of stages."""

import json

import pytest
import yaml

from tests.jobs import env, losses, script
from tests.runtime.launcher import ROOT, outputs

STEPS = 14
# Starting costs more than training, so the first attempt makes the unbroken run too.
BOTH_RUNS = script(f"""
    import hashlib, json, jax, numpy as np
    from examples.pipeline import train
    from spmd.jax import Checkpointer

    def note(name, state):
        shards = [one.data for leaf in jax.tree.leaves(state) for one in leaf.addressable_shards]
        bits = hashlib.sha256(b"".join(np.asarray(one).tobytes() for one in shards)).hexdigest()
        up = state[0]["layers"]["up"].addressable_shards
        layers = sorted({{n for one in up for n in range(train.LAYERS)[one.index[0]]}})
        with open(f"{{name}}.{{jax.process_index()}}.json", "w") as file:
            json.dump([bits, layers], file)

    def save_or_die(self, step, state, save=Checkpointer.save):
        if (jax.process_index(), step) == (1, 12):
            until("broken/9/commit_success.txt")
            os.kill(os.getpid(), signal.SIGKILL)
        return save(self, step, state)

    train.init()
    mesh = train.make_mesh()
    if attempt == 0:
        note("unbroken", train.train(mesh, "unbroken", {STEPS}))
        Checkpointer.save = save_or_die
    note("broken", train.train(mesh, "broken", {STEPS}))
""")
# The plain model from the start, and then four stages from the job's checkpoint.
ALONE = """
import sys
from examples.pipeline import train
from tests.runtime.pipeline.models import mesh_of, plain
piped, train.pipeline = train.pipeline, lambda layer, params, x, *_, **__: plain(layer, params, x)
train.train(mesh_of(stage=1, data=1, model=1), sys.argv[1] + "/plain", 18)
print("then")
train.pipeline = piped
train.train(mesh_of(stage=4, data=1, model=1), sys.argv[1] + "/broken", 18)
"""


@pytest.mark.slow
def test_the_example_learns_as_the_plain_model_through_a_kill_and_a_change_of_stages(run):
    spec = yaml.safe_load((ROOT / "examples/pipeline/job.yaml").read_text())["spec"]
    small = {"accelerator": "cpu", "devicesPerHost": 4}
    changes = small | {"command": BOTH_RUNS, "env": env(PYTHONPATH=str(ROOT))}
    job = run(**spec | changes, restart={"standby": False, "maxRestarts": 1})
    status = job.ends(0)
    assert [(one["slice"], one["reason"]) for one in status["failures"]] == [(1, "Signal")]
    assert status["attempts"][-1]["firstStep"] == 10
    for process, layers in enumerate([[0, 1], [2, 3]]):
        broken, unbroken = (
            json.loads((job.folder / f"{name}.{process}.json").read_text())
            for name in ("broken", "unbroken")
        )
        assert broken == unbroken
        assert broken[1] == layers

    [output] = outputs(["-c", ALONE, job.folder], 1, devices=4)
    wanted, resumed = map(losses, output.split("then\n"))
    assert list(resumed) == [*range(STEPS, 18)]
    assert losses(job.log) | resumed == pytest.approx(wanted, abs=1e-3)
    assert wanted[17] < wanted[0] - 1
