import contextlib
import json
import os
import subprocess

import pytest

from tests.jobs import eventually, manifest


class Run:
    """`spmdjob run --local --json` in a folder of its own."""

    def __init__(self, folder, spec, flags, env):
        self.folder = folder
        (folder / "job.yaml").write_text(json.dumps(manifest(**spec)))
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                ["spmdjob", "run", "job.yaml", "--local", "--json", *flags],
                cwd=folder,
                env=os.environ | env,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def wrote(self, *names):
        for name in names:
            eventually((self.folder / name).exists, explain=lambda: self.log)

    def prints(self, words):
        eventually(lambda: words in self.log, explain=lambda: self.log)

    def ends(self, code):
        """The final status."""
        output = self.process.stdout.read()
        assert self.process.wait() == code, self.log
        return json.loads(output)["status"] if output else None


@pytest.fixture
def run(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*flags, caller=None, **spec):
            started = Run(tmp_path, spec, flags, caller or {})
            stack.enter_context(started.process)
            stack.callback(started.process.kill)
            return started

        yield start
