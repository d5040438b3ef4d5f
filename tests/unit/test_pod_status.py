"""What a pod's status means, for cases that the test cluster's kubelets cannot be made to show."""

import math
from dataclasses import replace

import pytest

from spmdjob.api.shape import FIRST_HOST
from spmdjob.decide.world import Node
from spmdjob.pods import manifests
from spmdjob.pods.names import MAINTENANCE_TAINT
from spmdjob.pods.scheduling import Site
from spmdjob.pods.status import node_under, read_node, read_pod
from tests.jobs import job

WHEN = "2026-01-01T00:00:00Z"
KUBELET = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}
LOW = "The node was low on resource: memory. Threshold quantity: 100Mi, available: 9Mi. "


def pod(**status):
    manifest = manifests.pod(job(), FIRST_HOST, Site("operator"))
    manifest["metadata"] |= {"uid": "uid", "creationTimestamp": WHEN}
    return read_pod(manifest | {"status": status})


def ended(**how):
    sidecar = {"name": "gke-gcsfuse-sidecar", "state": {"running": {}}}
    return {"containerStatuses": [sidecar, {"name": "main", "state": {"terminated": how}}]}


@pytest.mark.parametrize(
    ("status", "kind", "reason"),
    [
        (ended(exitCode=137, reason="OOMKilled"), "Workload", "OOMKilled"),
        (ended(exitCode=255, reason="Unknown"), "Infrastructure", "Terminated"),
        (ended(exitCode=0, reason="Completed"), "Infrastructure", "Terminated"),
        (ended(exitCode=120, message="spmdjob needs Python 3.9 or later"), "Workload", "NoPython"),
        ({"phase": "Failed", "reason": "UnexpectedAdmissionError"}, "Infrastructure", None),
        ({"phase": "Failed", "reason": "Evicted", "message": LOW}, "Infrastructure", None),
    ],
)
def test_an_ending_is_read_from_the_main_container_or_the_pod(status, kind, reason):
    read = pod(**status)
    assert (read.running, read.ending.kind) == (False, kind)
    assert read.ending.reason == (reason or status["reason"])


def test_an_eviction_for_the_pods_own_memory_is_no_disruption():
    own = "Container main was using 9Gi, request is 1Gi, has larger consumption of memory."
    read = pod(phase="Failed", reason="Evicted", message=LOW + own, conditions=[KUBELET])
    assert (read.ending.kind, read.disruption) == ("Workload", None)
    assert pod(phase="Failed", reason="Terminated", conditions=[KUBELET]).disruption is not None


@pytest.mark.parametrize(("containers", "orphaned"), [("True", True), ("False", False)])
def test_a_silent_node_shows_in_the_pod_for_an_operator_that_reads_no_nodes(containers, orphaned):
    unready = {"type": "Ready", "status": "False", "lastTransitionTime": WHEN}
    read = pod(conditions=[unready, {"type": "ContainersReady", "status": containers}])
    assert (read.orphaned is not None) == orphaned


@pytest.mark.parametrize("tolerates", [False, True])
def test_maintenance_concerns_only_a_pod_that_would_not_come_back_to_the_node(tolerates):
    taint = {"key": MAINTENANCE_TAINT, "effect": "NoSchedule"}
    node = read_node({"metadata": {"labels": {"pool": "a"}}, "spec": {"taints": [taint]}}, "pool")
    placed = replace(pod(), node="node", tolerates_maintenance=tolerates)
    assert node_under(placed, {"node": node}) == Node(pool="a", maintenance=not tolerates)


def test_a_node_that_is_not_listed_is_gone_unless_the_list_cannot_be_read():
    placed = replace(pod(), node="node")
    assert (node_under(placed, {}), node_under(placed, None)) == (Node(-math.inf), Node())
