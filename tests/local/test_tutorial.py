"""The tutorial's own files and commands, taken from the page, do what the page says."""

import contextlib
import os
import re
import shlex
import subprocess

import pytest

from tests.jobs import eventually
from tests.testcluster.layout import ROOT

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/tutorial.md").read_text()
# The page's pauses leave a reader time for the kill. Here the first attempt waits for it instead.
WITHOUT_PAUSES = """
import os, sys, time
sleep = time.sleep
def pause(seconds):
    caller = sys._getframe(1).f_globals
    if caller["__name__"] != "__main__":
        sleep(seconds)
    elif os.environ["SPMD_ATTEMPT"] == "0" and caller["step"] == 100:
        sleep(3600)
time.sleep = pause
"""
VARYING = re.compile(r"(?<= )\d+(?=[,:]|$)|\[.*\]|(?<=succeeded in )[^,]*|(?<= started ).*")


class Section:
    """One numbered section of the page, followed in a folder."""

    def __init__(self, number, folder):
        self.text = re.search(rf"^## {number}\. .*?(?=^## |\Z)", PAGE, re.S | re.M)[0]
        self.folder = folder
        self.commands, self.outputs = self._blocks("sh"), self._blocks("text")
        for name, body in re.findall(r"as\s`(\S+)`[^`]*:\n\n```\w+\n(.*?)```", self.text, re.S):
            (folder / name).write_text(body)

    def _blocks(self, language):
        return re.findall(rf"```{language}\n(.*?)```", self.text, re.S)

    def run(self, command):
        with self.started(command) as process:
            assert process.wait() == 0, self.log
        return self.log

    @contextlib.contextmanager
    def started(self, command):
        with (
            (self.folder / "log").open("wb") as log,
            subprocess.Popen(
                shlex.split(command),
                cwd=self.folder,
                env=os.environ | {"PYTHONPATH": str(self.folder / "site")},
                stdout=log,
                stderr=log,
            ) as process,
        ):
            try:
                yield process
            finally:
                process.kill()

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")


def weights_in(output):
    return [[*map(float, found.split())] for found in re.findall(r"weights \[(.*)\]", output)]


def assert_as_shown(output, shown, hosts):
    """The page's lines, but for what varies by run, and the weights that one host reached."""

    def forms(text):
        lines = (line for line in text.splitlines() if not line.startswith((" ", "...", "Goodput")))
        return {VARYING.sub("_", line) for line in lines}

    # Whether the other hosts fail too, before they are stopped, depends on timing.
    assert not forms(shown) - forms(re.sub(r" \(\d other hosts? followed\)", "", output)), output
    # One unit in the last place that is printed. A skipped or repeated batch moves them further.
    expected = pytest.approx(weights_in(PAGE)[0], abs=1.1e-4)
    assert weights_in(output) == [expected] * hosts, output


def test_the_page_shows_one_result_throughout():
    first, *others = weights_in(PAGE)
    assert others == [first] * 6


@pytest.mark.parametrize(("number", "hosts"), [(2, 1), (3, 3)])
def test_it_trains_as_shown(tmp_path, number, hosts):
    section = Section(number, tmp_path)
    [command], [shown] = section.commands, section.outputs
    assert_as_shown(section.run(command), shown, hosts)


def test_a_killed_host_is_named_and_the_job_resumes_to_the_same_result(tmp_path):
    *_, section = (Section(number, tmp_path) for number in (3, 4, 5))
    start, kill = section.commands
    shown = "".join(section.outputs)
    victim = re.compile(r"first-0-1 \| .*process id (\d+)")
    assert kill.split() == ["kill", "-9", victim.search(shown)[1]]

    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(WITHOUT_PAUSES)
    with section.started(start) as job:
        # The save after step 99 first waits for the one before it to be committed.
        eventually(lambda: "step 100" in section.log or job.poll(), explain=lambda: section.log)
        assert job.poll() is None, section.log
        pid = victim.search(section.log)[1]
        subprocess.run(["sh", "-c", re.sub(r"\d+$", pid, kill.strip())], check=True)
        assert job.wait() == 0, section.log

    assert_as_shown(section.log, shown, hosts=3)
    after = section.log.partition("failed at step")[2]
    resumed = re.findall(r"\| .*starting at step (\d+)", after)
    assert len(set(resumed)) == 1, section.log
    assert int(resumed[0]) >= 50
    assert "Goodput" in section.log


def test_the_job_for_a_cluster_takes_the_scripts_batch(tmp_path):
    section = Section(6, tmp_path)
    assert "Each row is read once." in section.run(section.commands[0])
