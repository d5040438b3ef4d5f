"""What a Workload says, and what Kueue is told. tests/cluster has a whole job's dealings."""

import pytest

from spmdjob.api.status import Phase, Status
from spmdjob.decide.capacity.queueing import QueueAction, why_queued
from spmdjob.decide.world import Queue
from spmdjob.pods import workloads
from spmdjob.pods.names import QUEUE_LABEL
from spmdjob.pods.scheduling import Site
from tests.jobs import job


def queued(queue="team", **spec):
    plain = job(**spec)
    metadata = plain.metadata.model_copy(update={"labels": {QUEUE_LABEL: queue}})
    return plain.model_copy(update={"metadata": metadata})


def workload(reason="Preempted", **conditions):
    said = [
        {"type": kind, "status": str(holds), "reason": reason, "message": f"about {kind}"}
        for kind, holds in conditions.items()
    ]
    checks = [{"name": "flex", "state": "Pending", "message": "soon"}]
    status = {"conditions": said, "admission": {}, "admissionChecks": checks}
    return workloads.workload(queued(), Site("operator"), 0) | {"status": status}


ADMITTED = {"QuotaReserved": True, "Admitted": True}


@pytest.mark.parametrize(
    ("conditions", "owner", "why"),
    [
        ({}, queued(), "queued in team"),
        ({"QuotaReserved": False}, queued(), "queued in team: about QuotaReserved"),
        (
            {"QuotaReserved": True},
            queued(),
            "queued in team: it has its quota, and waits for the admission check flex soon",
        ),
        (ADMITTED, queued(), None),
        (ADMITTED | {"Evicted": True}, queued(), "evicted from team: about Evicted"),
        (ADMITTED | {"Finished": True}, queued(), "queued in team"),
        (ADMITTED, queued(slices=2), "queued in team"),
        (ADMITTED, queued("other"), "queued in other"),
    ],
)
def test_a_job_may_run_only_on_an_admitted_workload_of_its_present_spec(conditions, owner, why):
    ticket = workloads.read_ticket(owner, workload(**conditions))
    assert why_queued(Queue(workloads.queue_name(owner), ticket)) == why


@pytest.mark.parametrize(
    ("action", "field", "value"),
    [
        (QueueAction.SAY_HOSTS_UP, "hosts_up", True),
        (QueueAction.SAY_HOSTS_DOWN, "hosts_up", False),
        (QueueAction.SAY_FINISHED, "finished", True),
        (QueueAction.GIVE_QUOTA_BACK, "has_quota", False),
    ],
)
def test_what_kueue_is_told_shows_in_the_next_ticket(action, field, value):
    before = workload(**ADMITTED, Evicted=True, PodsReady=not value)
    after = workloads.telling(action, before, Status(phase=Phase.SUCCEEDED), 0)
    tickets = (workloads.read_ticket(queued(), stored) for stored in (before, after))
    assert [getattr(ticket, field) for ticket in tickets] == [not value, value]
    assert "admission" in before["status"]
    assert ("admission" in after["status"]) == (action is not QueueAction.GIVE_QUOTA_BACK)
