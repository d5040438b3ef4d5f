"""When a job gives up nodes or quota. tests/cluster shows the usual cases on the real scheduler."""

import pytest

from spmd_supervisor.protocol import wire
from spmdjob.decide.capacity import placement
from spmdjob.decide.world import Node, Queue, Refusal, Scheduling
from tests.unit.rig import Rig


def half_placed(created, priority=0, over_quota=False, **spec):
    """Its second slice has lost its pods, and cannot have new ones."""
    rig = Rig(**spec)
    metadata = rig.job.metadata.model_copy(update={"creation_timestamp": created})
    rig.job = rig.job.model_copy(update={"metadata": metadata})
    del rig.hosts[1, 0], rig.hosts[1, 1]
    rig.settle()
    if over_quota:
        rig.surroundings["refusal"] = Refusal("no more chips", over_quota=True)
    else:
        rig.obey()
        for number in (2, 3):
            rig.instance(number, node=None, running=False, scheduling=Scheduling(unplaceable=True))
            rig.host(number, node=Node(), connected=False)
    rig.instance(0, scheduling=Scheduling(priority=priority))
    rig.decide()
    return rig


@pytest.mark.parametrize(
    ("older", "younger", "yields"),
    [
        ({}, {}, (False, True)),
        ({"over_quota": True}, {"over_quota": True}, (False, True)),
        ({}, {"priority": 1}, (True, False)),
        ({"capacity": {"reservation": "a"}}, {}, (False, True)),
        ({"capacity": {"reservation": "a"}}, {"capacity": {"reservation": "b"}}, (False, False)),
        ({}, {"capacity": {"spot": True}}, (False, False)),
        ({}, {"accelerator": "v5p-16"}, (False, False)),
    ],
)
def test_a_job_makes_way_only_for_a_senior_that_wants_the_same(older, younger, yields):
    rigs = [half_placed(1, **older), half_placed(2, **younger)]
    claims = [placement.claim(rig.job, rig.world) for rig in rigs]
    for rig, expected in zip(rigs, yields, strict=True):
        rig.surroundings["claims"] = claims
        rig.decide(after=100)
        assert rig.actions.delete == ()
        rig.decide(after=21)
        assert (0 in rig.numbers(rig.actions.delete)) == expected


@pytest.mark.parametrize("absent", [True, False])
def test_a_finished_job_is_watched_until_its_quota_can_be_given_back(absent):
    rig = Rig(hosts=1)
    rig.report(0, state=wire.IDLE, succeeded=True)
    rig.instance(0, running=False, finished=True)
    rig.surroundings["queue"] = Queue("team", problem="no answer", absent=absent)
    assert (rig.decide().phase, rig.actions.at_rest) == ("Succeeded", absent)
