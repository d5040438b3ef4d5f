"""What a job costs the API server, in statuses and events, does not grow with its hosts."""

import pytest

from spmd_supervisor.protocol import wire
from spmdjob.decide.pace import report_seconds
from spmdjob.decide.world import Evidence
from tests.unit.rig import PEER_ERROR, Rig


def writes(rig):
    return rig.writes + sum(event.is_stored for event in rig.events)


def training(hosts):
    rig = Rig(hosts=hosts)
    rig.step(100)
    rig.decide(after=1)
    return rig


@pytest.mark.parametrize("hosts", [64, 4096])
def test_a_healthy_job_is_written_twice_a_minute(hosts):
    rig, look = training(hosts), report_seconds(hosts)
    before = writes(rig)
    for step in range(int(120 / look)):
        rig.step(101 + step)
        rig.decide(after=look)
    assert writes(rig) - before == 4


@pytest.mark.parametrize(("hosts", "seconds"), [(16, 0.8), (4096, 8)])
def test_a_restart_is_five_writes_though_every_host_fails_in_turn(hosts, seconds):
    rig = training(hosts)
    before, failed, each = writes(rig), rig.now, hosts // 8
    # The worst order: each report tells of an earlier failure, and the culprit's comes last.
    for turn in range(8):
        numbers = range(turn * each, (turn + 1) * each)
        for number in numbers:
            summary = PEER_ERROR if number < hosts - 1 else "ValueError"
            rig.fail(number, summary, ago=rig.now - failed + turn)
        rig.report(*numbers, state=wire.IDLE)
        rig.decide(after=seconds / 8)
    assert (rig.actions.order.action, rig.actions.order.attempt) == (wire.RUN, 1)
    assert (rig.status.failures[0].host, writes(rig) - before) == (hosts - 1, 3)

    rig.report(*range(hosts), fresh=True, state=wire.RUNNING)
    for step, activity in [(90, "redoing"), (101, "training")]:
        rig.step(step)
        assert rig.decide(after=1).time_spent.activity == activity
    assert writes(rig) - before == 5


def test_the_platforms_evidence_is_stored_at_once_since_it_goes_with_the_pod():
    rig = training(4)
    rig.fail(0, PEER_ERROR)
    rig.decide()
    rig.instance(3, disruption=Evidence("Preempted", "preempted"))
    rig.decide()
    del rig.hosts[rig.ids[3]]
    assert rig.settle().reason == "Preempted"
