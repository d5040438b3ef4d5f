"""One slice, one node pool, on the real scheduler. A job that is wholly placed is Starting."""

import contextlib

import pytest

from tests.cluster.client import Namespace
from tests.cluster.pools import Pools
from tests.jobs import eventually

FOUR_HOSTS = "v4-32"


@pytest.fixture
def pools(cluster):
    with contextlib.closing(Pools(cluster)) as pools:
        yield pools


def held(job, pools):
    """For each slice, the pool of each of its hosts that has a node."""
    slices = {}
    for host, pod in job.pods().items():
        if (node := pod["spec"].get("nodeName")) and "deletionTimestamp" not in pod["metadata"]:
            slices.setdefault(host.partition("-")[0], []).append(pools.of_node[node])
    return list(slices.values())


def test_racing_jobs_take_whole_pools_and_a_replaced_pod_returns_to_its_own(
    cluster, pools, namespace
):
    for number in range(8):
        pools.add(f"pool{number}", FOUR_HOSTS)
    other = Namespace(cluster, f"{namespace.name}-other")
    try:
        spaces = [namespace, other] * 5
        jobs = [ns.submit(f"j{n // 2}", accelerator=FOUR_HOSTS) for n, ns in enumerate(spaces)]

        def with_reason(reason):
            return [job for job in jobs if job.status.get("reason") == reason]

        eventually(lambda: sum(job.status.get("phase") == "Starting" for job in jobs) == 8)
        waiting = eventually(lambda: len(busy := with_reason("PoolsBusy")) == 2 and busy)
        taken = sorted(pool for job in jobs for pool in held(job, pools))
        assert taken == [[f"pool{number}"] * 4 for number in range(8)]

        job, leaver, *_ = (job for job in jobs if job not in waiting)
        home, uids = held(job, pools), job.uids()
        for host in ("0-0", "0-2"):
            cluster.send("DELETE", job.pod_path(host))
        job.until(lambda: len(set(job.uids().values()) - set(uids.values())) == 2)
        job.until(lambda: held(job, pools) == home)

        freed = held(leaver, pools)
        cluster.send("DELETE", leaver.path)
        eventually(lambda: sorted(held(job, pools) for job in waiting) == [[], freed])
    finally:
        other.remove()


def test_a_slice_waits_for_a_pool_and_moves_whole_from_a_broken_or_deleted_one(pools, namespace):
    job = namespace.submit(accelerator=FOUR_HOSTS, capacity={"spot": True})
    spot = {"labels": {"cloud.google.com/gke-spot": "true"}, "taint": "cloud.google.com/gke-spot"}
    pools.add("on-demand", FOUR_HOSTS)
    assert "gke-spot=true" in job.reaches("Pending", reason="NoSuchPool")["message"]

    pools.add("broken", FOUR_HOSTS, lacking=1, **spot)
    job.until(lambda: held(job, pools) == [["broken"] * 3])
    pools.add("whole", FOUR_HOSTS, **spot)
    job.until(lambda: held(job, pools) == [["whole"] * 4])
    assert "does not fit on its node pool" in job.events()["Moved"]
    assert (job.status["attempt"], job.status["failures"]) == (0, [])

    pools.remove(*pools.nodes("whole"))
    pools.add("recreated", FOUR_HOSTS, **spot)
    job.until(lambda: held(job, pools) == [["recreated"] * 4])
    assert job.status["restarts"] == 0


def test_of_two_jobs_that_each_hold_half_the_younger_makes_way(cluster, pools, namespace):
    two_slices = {"accelerator": "v4-16", "slices": 2}
    pools.add("first", "v4-16")
    older = namespace.submit("older", **two_slices)
    older.reaches("Pending", reason="PoolsBusy")
    # Only the younger may enter the second pool, until it has.
    pools.add("second", "v4-16", taint="early")
    tolerant = {"spec": {"tolerations": [{"key": "early", "operator": "Exists"}]}}
    younger = namespace.submit("younger", **two_slices, template=tolerant)
    younger.until(lambda: held(younger, pools) == [["second"] * 2])
    cluster.run("kubectl", "taint", "node", *pools.nodes("second"), "early-")

    # Jobs made within one second are of one age, and then either may be the one.
    jobs = [older, younger]
    (winner,) = eventually(lambda: [job for job in jobs if job.status["phase"] == "Starting"])
    (loser,) = (job for job in jobs if job is not winner)
    assert sorted(held(winner, pools)) == [["first"] * 2, ["second"] * 2]
    assert f"making way for the job {namespace.name}/{winner.name}" in loser.events()["Moved"]
    cluster.send("DELETE", winner.path)
    loser.reaches("Starting")


def test_a_higher_priority_takes_the_whole_pool_and_the_lower_returns(cluster, pools, namespace):
    classes = "/apis/scheduling.k8s.io/v1/priorityclasses"
    cluster.send("POST", classes, {"metadata": {"name": namespace.name}, "value": 1000})
    pools.add("only", FOUR_HOSTS)
    low = namespace.submit("low", accelerator=FOUR_HOSTS)
    low.reaches("Starting")
    urgent = {"spec": {"priorityClassName": namespace.name}}
    high = namespace.submit("high", accelerator=FOUR_HOSTS, template=urgent)
    high.reaches("Starting")
    low.reaches(reason="PoolsBusy")
    assert (held(high, pools), held(low, pools)) == ([["only"] * 4], [])
    cluster.send("DELETE", high.path)
    low.until(lambda: held(low, pools) == [["only"] * 4])
    assert low.status["restarts"] == 0


def test_the_start_timeout_names_the_hosts_that_never_joined_and_frees_them(pools, namespace):
    pools.add("pool", "v4-16")
    job = namespace.submit(accelerator="v4-16")
    job.reaches("Starting")
    job.patch(startTimeoutSeconds=1)
    status = job.reaches("Failed", reason="StartTimeout")
    assert (
        status["message"]
        == "attempt 0 did not start within 1 s: waiting for job-0-0 and job-0-1 to join"
    )
    job.until(lambda: not job.pods())
