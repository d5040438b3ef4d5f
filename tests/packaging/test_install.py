"""The package works away from the checkout."""

import json
import shutil
import sys

import pytest

from tests.jobs import manifest, script
from tests.testcluster.commands import run
from tests.testcluster.layout import ROOT

pytestmark = pytest.mark.slow

USES_THE_RUNTIME = script("import spmd.layout.axes; print('host', host, 'found', spmd.__file__)")


def as_wheel(folder):
    run("uv", "build", "--out-dir", folder, ROOT)  # From the source distribution.
    return next(folder.glob("*.whl"))


def as_git_url(folder):
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in (name for name in listed.splitlines() if (ROOT / name).exists()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=all"]):
        run("git", *identity, *command, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [as_wheel, as_git_url])
def test_an_installed_copy_runs_a_job(tmp_path, source):
    programs = tmp_path / "venv" / "bin"
    run("uv", "venv", f"--python={sys.executable}", programs.parent)
    pins = f"--constraints={ROOT / 'constraints/main.txt'}"
    run(
        "uv", "pip", "install", f"--python={programs / 'python'}", pins, source(tmp_path / "source")
    )
    (tmp_path / "job.yaml").write_text(json.dumps(manifest(hosts=2, command=USES_THE_RUNTIME)))
    alone = {"cwd": tmp_path, "env": {"PATH": str(programs)}}
    output = run(programs / "spmdjob", "run", "job.yaml", "--local", **alone)
    assert f"host 1 found {programs.parent}" in output
    assert "kind: Pod" in run(programs / "spmdjob", "render", "job.yaml", **alone)


def test_the_operator_folder_does_not_shadow_the_standard_library():
    assert not (ROOT / "operator" / "__init__.py").exists()
