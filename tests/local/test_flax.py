"""The Flax example on two hosts, with a kill, and with a profiler's trace from each host."""

import json
import re

import pytest
import yaml
from jax.profiler import ProfileData

from tests import pages
from tests.jobs import env, losses, script
from tests.testcluster.layout import ROOT

EXAMPLE = ROOT / "examples/flax"
# Starting costs more than training, so the first attempt makes the unbroken run too.
BOTH_RUNS = script("""
    import hashlib, json, jax, numpy as np, train
    from spmd.jax import Checkpointer

    def note(name, state):
        def digest(leaf):
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            shards = [one.data for one in leaf.addressable_shards]
            shards = [jax.random.key_data(one) if is_key else one for one in shards]
            bits = hashlib.sha256(b"".join(np.asarray(one).tobytes() for one in shards))
            return [str(leaf.sharding.spec), bits.hexdigest()]
        leaves = {jax.tree_util.keystr(p): digest(x) for p, x in jax.tree.leaves_with_path(state)}
        with open(f"{name}.{host}.json", "w") as file: json.dump(leaves, file)

    def save_or_die(self, step, state, save=Checkpointer.save):
        if (host, step) == (1, 55):
            until("broken/49/commit_success.txt")
            os.kill(os.getpid(), signal.SIGKILL)
        return save(self, step, state)

    train.init()
    mesh, points = train.make_mesh(), train.make_points(2000)
    if attempt == 0:
        note("unbroken", train.train(mesh, points, "unbroken", epochs=2))
        Checkpointer.save = save_or_die
    note("broken", train.train(mesh, points, "broken", epochs=2))
    with jax.profiler.trace("traces"), jax.profiler.TraceAnnotation(f"on host {host}"):
        pass
""")


def annotations_in(trace):
    lines = (line for plane in ProfileData.from_file(str(trace)).planes for line in plane.lines)
    return [event.name for line in lines for event in line.events if event.name.startswith("on ")]


@pytest.mark.slow
def test_a_killed_flax_run_ends_bit_for_bit_as_an_unbroken_one_and_each_host_keeps_its_trace(run):
    spec = yaml.safe_load((EXAMPLE / "job.yaml").read_text())["spec"]
    variables = env(PYTHONPATH=str(EXAMPLE), JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    changes = {"command": BOTH_RUNS, "env": variables}
    job = run(**spec | changes, restart={"standby": False, "maxRestarts": 1})
    status = job.ends(0)
    assert [(one["host"], one["reason"]) for one in status["failures"]] == [(1, "Signal")]
    assert status["attempts"][-1]["firstStep"] == 50
    assert losses(job.log)[60] < losses(job.log)[0] / 2
    assert not losses("".join(line for line in job.log.splitlines() if line.startswith("job-0-1")))

    for host in range(2):
        broken, unbroken = (
            json.loads((job.folder / f"{name}.{host}.json").read_text())
            for name in ("broken", "unbroken")
        )
        assert broken == unbroken
        assert "'model'" in broken["[1]['opt_state'][0]['nu']['up']['kernel'].value"][0]
        assert "[0]['dropout']['rngs']['count'].value" in broken

    traces = job.folder.glob("traces/plugins/profile/*/*.xplane.pb")
    assert {trace.name: annotations_in(trace) for trace in traces} == {
        "job-0-0.xplane.pb": ["on host 0"],
        "job-0-1.xplane.pb": ["on host 1"],
    }
    assert [entry.name for entry in (job.folder / "traces").iterdir()] == ["plugins"]


def test_the_code_on_the_flax_page_is_the_examples():
    example = re.sub(r"\s+", "", (EXAMPLE / "train.py").read_text())
    shown = [re.sub(r"\s+", "", block) for block in pages.blocks("flax.md", "python")]
    assert len(shown) > 3
    assert [block for block in shown if block not in example] == []
