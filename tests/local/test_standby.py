"""Standbys on two hosts, from the manifest to the status."""

import pytest

from tests.jobs import script
from tests.supervisor.standbys import HAS_A_STANDBY

TRAINER = script("""
    import settings
    import jax
    from jax.experimental.multihost_utils import process_allgather
    jax.distributed.initialize()
    say("step", 2 * attempt)
    total = process_allgather(jax.numpy.ones(1)).sum()
    say("step", 2 * attempt + 1)
    say("attempt", attempt, "sums to", total, total.dtype)
    if attempt < 2:
        while not has_a_standby(): time.sleep(0.05)
        process_allgather(0)
        if host == 1: raise RuntimeError("told to")
        forever()
""")[2]
SETTINGS = "import os\nif int(os.environ['SPMD_ATTEMPT']) > 1: os.environ['JAX_ENABLE_X64'] = '1'"


@pytest.mark.slow
def test_restarts_are_warm_and_one_that_a_standby_must_end_is_not_charged(run, tmp_path):
    (tmp_path / "train.py").write_text(HAS_A_STANDBY + TRAINER)
    (tmp_path / "settings.py").write_text(SETTINGS)
    job = run(hosts=2, progress={"stepPattern": r"step (\d+)"})
    status = job.ends(0)
    starts = {row["attempt"]: row for row in status["attempts"]}
    assert (starts[1]["start"], starts[3]["start"]) == ("Warm", "Cold")
    assert "JAX_ENABLE_X64 is not as it was" in status["failures"][-1]["summary"]
    assert [one["kind"] for one in status["failures"]] == ["Workload", "Workload", "Infrastructure"]
    assert status["restarts"] == 2
    assert "attempt 1 sums to 2.0 float32" in job.log
    assert "attempt 2 sums" not in job.log
    assert "attempt 3 sums to 2.0 float64" in job.log
