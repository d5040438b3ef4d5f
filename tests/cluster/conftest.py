"""These tests share one cluster, made afresh from the working tree.

With REUSE_CLUSTER=1 they take the one that `make cluster-up` started, as it is, and leave it up.
"""

import contextlib
import os
import secrets

import pytest

from tests.cluster.client import Cluster, Namespace
from tests.cluster.submitter import Submitter
from tests.testcluster import lifecycle, machine
from tests.testcluster.layout import TPU_NODES, TPU_POOL_LABELS


def pytest_collection_modifyitems(items):
    # The first test to run also waits for packages to be installed and images to be built.
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(900, func_only=True))


@pytest.fixture(scope="package")
def cluster():
    if obstacle := machine.obstacle():
        pytest.skip(obstacle)
    if os.environ.get("REUSE_CLUSTER") == "1" and lifecycle.is_up():
        yield Cluster()
        return
    lifecycle.up()
    try:
        yield Cluster()
    finally:
        lifecycle.down()


@pytest.fixture
def namespace(cluster):
    namespace = Namespace(cluster, f"test-{secrets.token_hex(4)}")
    yield namespace
    namespace.remove()


@pytest.fixture
def spmdjob(namespace, tmp_path):
    with contextlib.closing(Submitter(namespace, tmp_path)) as submitter:
        yield submitter


@pytest.fixture
def two_host_pools(cluster):
    """The four TPU nodes, relabelled as two pools of v5e-8."""

    def label(node, labels):
        cluster.send("PATCH", f"/api/v1/nodes/{node.name}", {"metadata": {"labels": labels}})

    for index, node in enumerate(TPU_NODES):
        pool = {"cloud.google.com/gke-nodepool": f"v5e-8-{index // 2}"}
        label(node, pool | {"cloud.google.com/gke-tpu-topology": "2x4"})
    yield {"accelerator": "v5e-8", "devicesPerHost": 4}
    for node in TPU_NODES:
        label(node, TPU_POOL_LABELS)
