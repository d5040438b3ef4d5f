"""The other files here need eight devices, and so a process of their own."""

import subprocess
import sys

import pytest

from tests.runtime.launcher import ROOT, clean_environment


def assert_pass(python, *names):
    files = [f"tests/runtime/pipeline/{name}.py" for name in names]
    command = [python, "-m", "pytest", "-q", "--tb=short", *files]
    ended = subprocess.run(
        command, cwd=ROOT, env=clean_environment(8), capture_output=True, text=True, check=False
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr


@pytest.mark.slow
def test_a_pipeline_keeps_its_promises():
    assert_pass(sys.executable, "results", "programs", "refusals", "with_flax")
