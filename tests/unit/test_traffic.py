"""A large job's requests leave room for other jobs' restarts."""

import asyncio

import pytest

from spmdjob.api.status import Phase
from spmdjob.cluster.batches import Batches
from spmdjob.cluster.traffic import Traffic, Window


@pytest.mark.parametrize(
    ("round_trip", "work", "sizes"),
    [(0.03, 0.001, [16]), (0.01, 0.002, range(6, 9)), (0, 0.005, range(1, 4))],
    ids=["far", "near", "short of cores"],
)
def test_a_batch_grows_until_the_server_answers_half_as_fast(round_trip, work, sizes):
    window = Window(100)
    for _ in range(100):
        window.answered(round_trip + work * window.size(in_company=True))
    assert window.size(in_company=True) in sizes
    assert window.size(in_company=False) == Window(16).size(in_company=True) == 16


def test_others_yield_to_a_restart_until_it_is_over():
    jobs = Traffic()
    jobs.note("small", Phase.RUNNING, 0)
    assert (jobs.has_company("huge"), jobs.has_company("small")) == (True, False)
    assert not jobs.must_yield("huge", 1)
    jobs.note("small", Phase.RESTARTING, 2)
    assert (jobs.must_yield("huge", 2.1), jobs.must_yield("small", 2.1)) == (True, False)
    jobs.note("small", Phase.RUNNING, 2.1)
    assert not jobs.must_yield("huge", 2.1)
    jobs.note("small", None, 3)
    assert not jobs.has_company("huge")


@pytest.mark.parametrize(("failing", "most"), [(1, 25), (1000, 500)])
def test_jobs_that_keep_failing_cannot_starve_a_start(failing, most):
    jobs, held = Traffic(), 0
    for tick in range(1000):
        jobs.note(f"job{tick % failing}", Phase.RESTARTING, tick / 100)
        held += jobs.must_yield("huge", tick / 100)
    assert 0 < held <= most * 1.05


@pytest.mark.parametrize(("phase", "first"), [(Phase.RUNNING, 1), (Phase.PENDING, 16)])
def test_a_batch_starts_small_beside_a_job_that_trains_and_stops_at_an_error(phase, first):
    jobs, begun = Traffic(), []
    jobs.note("small", phase, 0)

    async def send(item):
        begun.append(item)
        await asyncio.sleep(0)
        raise ValueError(item)

    with pytest.raises(ValueError, match=r"^0$"):
        asyncio.run(Batches(jobs, "huge").for_each(range(100), send))
    assert begun == list(range(first))
