"""A JAX job on real supervisors resumes from its snapshots, whatever ends an attempt."""

import os

import pytest

from tests.jobs import env
from tests.runtime.launcher import ROOT
from tests.runtime.snapshots import read_lines


@pytest.mark.slow
def test_a_lost_host_an_exception_and_a_kill_in_mid_copy_leave_the_weights_as_they_would_be(run):
    command = ["python", "-m", "tests.runtime.programs.snapshots", "host", "exception", "copy"]
    job = run(hosts=2, devicesPerHost=2, command=command, env=env(PYTHONPATH=str(ROOT)))
    assert job.ends(0)["attempt"] == 3
    for host in range(2):
        *resumes, left, end = read_lines(job.folder / f"facts.{host}")
        origins = [resume["origin"] for resume in resumes]
        assert origins == ["Nothing", "PeerSnapshot", "Snapshot", "Snapshot"], job.log
        # They failed in steps 5, 11 and 17. The lost host may not have sent its last copy.
        assert [resume["step"] for resume in resumes] in ([0, 5, 11, 17], [0, 4, 11, 17])
        assert end["weights"] == end["unbroken"]
        assert (left["blocks"], os.path.exists(left["memory"])) == (0, False)
        assert end["on_another_mesh"] == 0
    for attempt, resume in enumerate(resumes[1:]):
        assert not (job.folder / f"begun.{attempt}.{resume['step'] + 3}").exists()
    assert "it is of another mesh, data=4, and this one is fsdp=2 tensor=2" in job.log
