"""A progress bar reaches a container's log while it is still being drawn."""

import subprocess
import sys

import pytest

from spmd_supervisor.command.redraws import BREAK
from tests.jobs import eventually

DRAWS = """
import itertools, os, sys, time
from spmd_supervisor.command.output import Output
output = Output(int(sys.argv[1]), to_container_log=True)
for number in itertools.count():
    os.write(output.streams[0][0], b"\\r%d it" % number)
    time.sleep(float(sys.argv[2]))
"""


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("pause", [0, 0.1])
def test_a_bar_that_never_rests_is_broken_off_between_drawings(tmp_path, processes, pause):
    log, command = tmp_path / "log", [sys.executable, "-c", DRAWS, str(processes), str(pause)]
    with log.open("wb") as file, subprocess.Popen(command, stdout=file) as process:
        try:
            eventually(lambda: log.read_bytes().count(BREAK) >= 2)
        finally:
            process.kill()
    first, second, *_ = (part.rstrip(b"\r").split(b"\r") for part in log.read_bytes().split(BREAK))
    assert second[1] == first[-1]
    drawings = [*filter(None, first), *second[2:]]
    assert drawings == [b"%d it" % number for number in range(len(drawings))]
