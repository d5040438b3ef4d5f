"""What can be checked of the CI files, ours and the examples, with no GitHub or GitLab."""

import re
import shlex
import subprocess

import pytest
import yaml
from typer.main import get_command

from spmdjob.cli.main import app
from tests.testcluster import machine
from tests.testcluster.layout import ROOT, TOOLS

WORKFLOWS = [*ROOT.glob(".github/workflows/*.yaml"), ROOT / "examples/ci/github-actions.yaml"]


def test_the_workflows_pass_actionlint():
    if obstacle := machine.tools_obstacle():
        pytest.skip(obstacle)
    machine.install_tools()
    # Without the linters that it would use only on machines that happen to have them.
    command = [TOOLS / "bin" / "actionlint", "-shellcheck=", "-pyflakes=", *WORKFLOWS]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_values_reach_a_script_only_as_variables(path):
    jobs = yaml.safe_load(path.read_text())["jobs"].values()
    scripts = [step["run"] for job in jobs for step in job["steps"] if "run" in step]
    assert scripts
    assert [script for script in scripts if "${{" in script] == []


@pytest.mark.parametrize("example", ["github-actions.yaml", "gitlab-ci.yaml"])
def test_an_examples_commands_are_the_command_lines(example):
    text = (ROOT / "examples/ci" / example).read_text()
    commands = [
        shlex.split(line) for line in re.findall(r"(?:run:|-) (?:exec )?spmdjob (.*)", text)
    ]
    assert [verb for verb, *_ in commands] == ["run", "delete"]
    for verb, *arguments in commands:
        get_command(app).commands[verb].make_context(verb, arguments)  # Parses, and runs nothing.
