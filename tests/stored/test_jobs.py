"""An upgraded operator finds jobs that an earlier one wrote."""

import json

from spmdjob.api.job import SPMDJob
from spmdjob.cluster.keys import job_secret
from tests.stored import as_far_as, every_sample
from tests.unit.rig import Rig


def read_whole(stored):
    """`from_server` passes over what it does not know, so a renamed field would go unnoticed."""
    job = SPMDJob.from_server(stored)
    assert as_far_as(stored, job.to_json()) == stored
    return job


@every_sample("finished.json")
def test_a_finished_job_is_read_whole(sample):
    status = read_whole(json.loads(sample.read_text())).status
    assert status.condition("Complete")
    assert [(f.host, f.reason) for f in status.failures] == [(1, "Exception"), (0, "Signal")]


@every_sample("restarting.json")
def test_a_restart_goes_on_with_its_cause_and_on_the_same_pods(sample):
    stored, rig = json.loads(sample.read_text()), Rig()
    rig.job = read_whole(stored["job"])
    rig.shape, rig.now = rig.job.spec.shape, rig.status.recovery.stop.since + 1
    for number in range(len(rig.ids)):
        rig.instance(number, revision=stored["revision"])
    pods = [host.instance for host in rig.hosts.values()]
    rig.settle()
    rig.start()
    assert (rig.status.attempt, rig.status.restarts) == (1, 1)
    assert [(f.slice, f.host, f.step) for f in rig.status.failures] == [(1, 1, 40)]
    assert [host.instance for host in rig.hosts.values()] == pods


@every_sample("restarting.json")
def test_a_running_jobs_secret_is_derived_again(sample):
    assert job_secret(b"key", "uid") == json.loads(sample.read_text())["secret"]
