"""When a job gives up nodes or quota. tests/cluster shows the usual cases on the real scheduler."""

import pytest

from spmd_supervisor import wire
from spmdjob.gang import placement
from spmdjob.gang.world import Node, Queue, Refusal
from tests.unit.gang import Gang


def half_placed(created, priority=0, over_quota=False, **spec):
    """Its second slice has lost its pods, and cannot have new ones."""
    gang = Gang(**spec)
    metadata = gang.job.metadata.model_copy(update={"creation_timestamp": created})
    gang.job = gang.job.model_copy(update={"metadata": metadata})
    del gang.hosts[1, 0], gang.hosts[1, 1]
    gang.settle()
    if over_quota:
        gang.surroundings["refusal"] = Refusal("exceeded quota: chips")
    else:
        gang.obey()
        for number in (2, 3):
            gang.pod(number, node=None, running=False, unplaceable=True)
            gang.host(number, node=Node(), connected=False)
    gang.pod(0, priority=priority)
    gang.decide()
    return gang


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
    gangs = [half_placed(1, **older), half_placed(2, **younger)]
    claims = [placement.claim(gang.job, gang.world) for gang in gangs]
    for gang, expected in zip(gangs, yields, strict=True):
        gang.surroundings["claims"] = claims
        gang.decide(after=100)
        assert gang.actions.delete == ()
        gang.decide(after=21)
        assert (0 in gang.numbers(gang.actions.delete)) == expected


@pytest.mark.parametrize("absent", [True, False])
def test_a_finished_job_is_watched_until_its_quota_can_be_given_back(absent):
    gang = Gang(hosts=1)
    gang.report(0, state=wire.IDLE, succeeded=True)
    gang.pod(0, running=False, finished=True)
    gang.surroundings["queue"] = Queue(problem="no answer", absent=absent)
    assert (gang.decide().phase, gang.actions.at_rest) == ("Succeeded", absent)
