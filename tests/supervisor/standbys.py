"""Attempts of one script under a real supervisor, warm and cold."""

import json
import textwrap
from pathlib import Path

from spmd_supervisor.command import processes
from spmd_supervisor.protocol import wire
from tests.jobs import eventually

# The script's end. It shows steps, and waits to be stopped.
TRAINS = """
import time
print("step 0")
print("step 1")
time.sleep(600)
"""
READY = "spmd-standby"


def write(path, text, end=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text) + end)


def named(root, name):
    def name_of(pid):
        try:
            return Path(f"/proc/{pid}/comm").read_text().strip()
        except OSError:
            return ""

    below = processes.descendants(root, processes.parents())
    return sorted(pid for pid in below if name_of(pid) == name)


class Attempts:
    def __init__(self, host):
        self.host, self.number = host, -1

    def start(self, standby=True):
        """Returns once the script has shown its steps."""
        if self.number >= 0:
            self.stop()
        self.number += 1
        self._begun = len(self.host.log())
        order = wire.Order(
            self.number,
            wire.RUN,
            f"127.0.0.1:{self.number + 1}",
            step_pattern=r"step (\d+)",
            standby=standby,
        )
        self.host.operator.send(order)
        self.report = self.host.report(lambda r: r.advanced or r.failure, attempt=self.number)
        eventually(lambda: self.report.failure or "step 1" in self.output, explain=self.host.log)
        return self.report

    def stop(self):
        self.host.order(wire.STOP, self.number)
        self.host.report(attempt=self.number, state=wire.IDLE)

    def standbys(self, count=1):
        def ready():
            pids = named(self.host.process.pid, READY)
            return len(pids) == count and pids

        return eventually(ready, explain=self.host.log)

    def restart(self, meanwhile=lambda: None):
        """With a standby that is ready."""
        self.standbys()
        meanwhile()
        return self.start()

    @property
    def output(self):
        return self.host.log()[self._begun :]

    def seen(self):
        """What the script has printed as JSON, after the word "seen"."""
        lines = [line for line in self.output.splitlines() if line.startswith("seen ")]
        assert len(lines) == 1, self.output
        return json.loads(lines[0].removeprefix("seen "))
