"""The examples, run as their docstrings say, with the meshes of their manifests."""

import json
import re

import pytest
import yaml

from tests.jobs import losses
from tests.runtime.launcher import ROOT, outputs

pytestmark = pytest.mark.slow


def test_the_language_model_learns_the_same_on_four_hosts_as_on_one_device():
    spec = yaml.safe_load((ROOT / "examples/lm/job.yaml").read_text())["spec"]
    command = [*spec["command"][1:], "--steps=12"]
    [alone] = outputs(command, 1)
    hosts = outputs(command, 4, devices=2, environment={"SPMD_MESH": json.dumps(spec["mesh"])})
    assert losses(alone)[11] < losses(alone)[0] - 0.5
    assert losses(hosts[0]) == pytest.approx(losses(alone), abs=1e-3)
    assert "data=4 x model=2" in hosts[0]
    assert "The model writes: " in hosts[0]
    assert not any(map(losses, hosts[1:]))


def test_the_resume_example_goes_on_with_fewer_hosts(tmp_path):
    command = ["examples/resume/train.py", "--directory", tmp_path]
    outputs([*command, "--epochs=1"], 2)
    [output] = outputs([*command, "--epochs=2"], 1)
    assert "steps already done: 32" in output
    assert list(losses(output)) == [50]
    assert int(re.search(r"(\d+) of 1001 held-out", output)[1]) > 700


def test_the_guides_first_program_learns(tmp_path):
    program = re.search(r"```python\n(.*?)```", (ROOT / "docs/jax.md").read_text(), re.DOTALL)[1]
    in_a_new_folder = f"import os; os.chdir({str(tmp_path)!r})\n{program}"
    assert "[1. 1. 1. 1. 1. 1. 1. 1.]" in outputs(["-c", in_a_new_folder], 1, devices=4)[0]
