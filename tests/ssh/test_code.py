"""--code keeps a folder current on every host, and never takes the job's own files."""

import os

import pytest

from tests.sshhosts.host import HOME

WORK = ".spmdjob/jobs/job/work"
TRAIN = """#!/usr/bin/env python3
import os, pathlib
from model import layers
print("depth", layers.DEPTH, "in", os.getcwd())
with open("results.txt", "a") as results: print(layers.DEPTH, file=results)
pathlib.Path("settings.ini").write_text("tuned")
"""


def write_code(user):
    code = user.folder / "code"
    for name, text in {
        "train.py": TRAIN,
        "model/layers.py": "DEPTH = 1",
        "old/unused.py": "",
        "settings.ini": "plain",
        "it's a $name.txt": "awkward",
        ".gitignore": "*.key\n",
        "private.key": "secret",
    }.items():
        (code / name).parent.mkdir(parents=True, exist_ok=True)
        (code / name).write_text(text)
    (code / "train.py").chmod(0o755)
    (code / "vocabulary").write_bytes(os.urandom(2**20))
    (code / "link.py").symlink_to("model/layers.py")
    return code


def files(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)) for path in paths if not path.is_dir()}


@pytest.mark.slow
def test_only_changes_are_sent_and_delete_leaves_what_the_job_made_or_changed(user):
    code, vm1 = write_code(user), user.hosts[1]
    work = vm1.home / WORK
    first = user.run("--code", "code", command=["./train.py"]).ends(0)
    assert f"depth 1 in {HOME}/{WORK}" in first.log
    assert files(work) == files(code) - {"private.key"} | {"results.txt"}
    assert os.readlink(work / "link.py") == "model/layers.py"
    received = vm1.bytes_from_laptop()
    assert received > 2**20

    # The same size, so that bytecode from the first run could pass for it.
    (code / "model/layers.py").write_text("DEPTH = 2")
    (code / "old/unused.py").unlink()
    assert "depth 2" in user.run("--code", "code", "--replace", command=["./train.py"]).ends(0).log
    assert vm1.bytes_from_laptop() - received < 2**17
    assert files(work) == files(code) - {"private.key"} | {"results.txt", "settings.ini.kept-1"}
    assert (work / "results.txt").read_text() == "1\n2\n"
    assert "awkward" in user.do("exec", "job", "--", "cat", "it's a $name.txt").output

    assert WORK in user.do("delete", "job").log
    own = "results.txt", "settings.ini", "settings.ini.kept-1"
    assert files(vm1.home / ".spmdjob/jobs") == {f"job/work/{name}" for name in own}
    user.do("status", "job", "--ssh", "vm0,vm1", code=2)


def test_a_file_that_was_changed_or_removed_on_a_host_is_sent_again(user):
    write_code(user)
    user.run("--code", "code", command=["./train.py"]).ends(0)
    user.hosts[0].run("sh", "-c", f"echo DEPTH=77 >{WORK}/model/layers.py")
    user.hosts[1].run("rm", "-r", f"{WORK}/model")
    again = user.run("--code", "code", "--replace", command=["./train.py"]).ends(0)
    assert again.status["attempt"] == 0
    assert [(host.home / WORK / "results.txt").read_text() for host in user.hosts] == ["1\n1\n"] * 2


def test_hosts_that_share_their_home_folder_share_one_working_folder(user):
    write_code(user)
    user.hosts[0].run("mkdir", user.marks / "home")
    for host in user.hosts:
        host.run("ln", "-s", user.marks / "home", ".spmdjob")
    user.run("--code", "code", command=["./train.py"]).ends(0)
    user.run("--code", "code", "--replace", command=["./train.py"]).ends(0)
    user.do("delete", "job")
    work = user.marks / "home/jobs/job/work"
    assert files(work.parent) == {
        "work/results.txt",
        "work/settings.ini",
        "work/settings.ini.kept-1",
    }
    assert (work / "results.txt").read_text() == "1\n" * 4
