"""What a job costs the API server, in statuses and events, does not grow with its hosts."""

import pytest

from spmd_supervisor import wire
from spmdjob.gang.decide import report_seconds
from spmdjob.gang.world import Trouble
from tests.unit.gang import PEER_ERROR, Gang


def writes(gang):
    return gang.writes + len(gang.events)


def training(hosts):
    gang = Gang(hosts=hosts)
    gang.step(100)
    gang.decide(after=1)
    return gang


@pytest.mark.parametrize("hosts", [64, 4096])
def test_a_healthy_job_is_written_twice_a_minute(hosts):
    gang, look = training(hosts), report_seconds(hosts)
    before = writes(gang)
    for step in range(int(120 / look)):
        gang.step(101 + step)
        gang.decide(after=look)
    assert writes(gang) - before == 4


@pytest.mark.parametrize(("hosts", "seconds"), [(16, 0.8), (4096, 8)])
def test_a_restart_is_five_writes_though_every_host_fails_in_turn(hosts, seconds):
    gang = training(hosts)
    before, failed, each = writes(gang), gang.now, hosts // 8
    # The worst order: each report tells of an earlier failure, and the culprit's comes last.
    for turn in range(8):
        numbers = range(turn * each, (turn + 1) * each)
        for number in numbers:
            summary = PEER_ERROR if number < hosts - 1 else "ValueError"
            gang.fail(number, summary, ago=gang.now - failed + turn)
        gang.report(*numbers, state=wire.IDLE)
        gang.decide(after=seconds / 8)
    assert (gang.actions.order.action, gang.actions.order.attempt) == (wire.RUN, 1)
    assert (gang.status.failures[0].host, writes(gang) - before) == (hosts - 1, 3)

    gang.report(*range(hosts), fresh=True, state=wire.RUNNING)
    for step, activity in [(90, "redoing"), (101, "training")]:
        gang.step(step)
        assert gang.decide(after=1).time_spent.activity == activity
    assert writes(gang) - before == 5


def test_the_platforms_evidence_is_stored_at_once_since_it_goes_with_the_pod():
    gang = training(4)
    gang.fail(0, PEER_ERROR)
    gang.decide()
    gang.pod(3, disruption=Trouble("Preempted", "preempted"))
    gang.decide()
    del gang.hosts[gang.ids[3]]
    assert gang.settle().reason == "Preempted"
