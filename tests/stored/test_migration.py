"""An earlier release kept some facts only in its reason and conditions. An upgrade finds them."""

import pytest

from spmd_supervisor.protocol import wire
from spmdjob.api.job import SPMDJob
from tests.unit.rig import Rig

LATER_NOTES = ("confirming", "stall", "straggler")


def stalled(**progress):
    rig = Rig(progress=progress)
    rig.step(5, quiet_seconds=100)
    rig.decide()
    return rig


def collecting_stacks():
    return stalled(timeoutSeconds=60)


def stall_reported():
    rig = stalled()
    rig.decide(after=11)
    return rig


def straggling():
    rig = Rig()
    rig.step(5)
    rig.report(2, input_wait=0.6)
    rig.decide()
    return rig


def confirming():
    rig = Rig(started=False)
    rig.decide()
    rig.obey()
    rig.instance(1, running=False)
    rig.decide()
    return rig


@pytest.mark.parametrize("situation", [collecting_stacks, stall_reported, straggling, confirming])
def test_a_status_without_the_later_notes_gets_them_from_what_it_shows(situation):
    rig = situation()
    assert rig.actions.order.action == wire.RUN
    stored = rig.job.to_json()
    dropped = [stored["status"]["recovery"].pop(note, None) for note in LATER_NOTES]
    assert any(dropped)
    assert SPMDJob.from_server(stored).status == rig.status
