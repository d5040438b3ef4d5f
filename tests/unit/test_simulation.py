"""The invariants hold on thousands of random schedules. `Simulation` checks most as it goes."""

from collections import Counter

import pytest

from spmdjob.api.status import Activity, FailureKind, Phase
from tests.unit.simulation import Simulation

SCHEDULES = 250


@pytest.mark.parametrize("first_seed", range(0, 2000, SCHEDULES))
def test_every_job_ends_rightly_and_pays_only_for_its_own_faults(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + SCHEDULES):
        simulation = Simulation(seed)
        started = simulation.now
        try:
            simulation.run()
            status = simulation.status
            assert status.phase is (Phase.FAILED if simulation.always_fails else Phase.SUCCEEDED)
            for attempt, failure in simulation.failures.items():
                if failure.kind is not FailureKind.INFRASTRUCTURE:
                    assert attempt in simulation.own_faults, failure
                seen[failure.reason] += 1
            accounted = sum(getattr(status.time_spent, kind) for kind in Activity)
            assert accounted == pytest.approx(status.completion_time - started, abs=20)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    assert {"Exception", "Stalled", "Evicted", "PodDeleted"} <= seen.keys()
    assert seen["NodeLost"] + seen["Unresponsive"] > 0
