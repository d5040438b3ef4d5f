"""Rules for every tier: no metadata queries, and no silent skips in CI."""

import os
import sys

import pytest

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
# The tests' own jobs do not belong on CI's page.
os.environ.pop("GITHUB_STEP_SUMMARY", None)
# So that `python`, `python3` and `spmdjob` in a test's command are this environment's.
os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])

# Claims that both frameworks share.
pytest.register_assert_rewrite(
    "tests.runtime.accidents",
    "tests.runtime.agreeing_claims",
    "tests.runtime.averaging_claims",
    "tests.runtime.storage_claims",
    "tests.ssh.user",
)

# Collected only when it is named, as `make test-libtpu` does.
collect_ignore = ["libtpu"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker begins with the cluster's tests, which mostly wait, and then helps the other.

    Apart from those, a worker takes a whole file, or all the tests that share the API server.
    """
    items.sort(key=lambda item: "cluster" not in item.fixturenames)
    for item in items:
        group = "apiserver" if item.path.parent.name == "apiserver" else item.path.stem
        item.add_marker(
            pytest.mark.xdist_group("cluster" if "cluster" in item.fixturenames else group)
        )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """The cluster's tests cannot be shared out, so the others take only the CPU that they leave."""
    if "PYTEST_XDIST_WORKER" in os.environ and "cluster" not in item.fixturenames:
        os.setpriority(os.PRIO_PROCESS, 0, max(10, os.getpriority(os.PRIO_PROCESS, 0)))


def _fail_a_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"CI=true allows no skips. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_skip_in_ci((yield))
