"""Jobs that run on the slices that they can get, and islands that go on without each other."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cluster.labels import in_v5e_8, relabel
from tests.cluster.network import partitioned
from tests.cluster.obedient import finished
from tests.jobs import eventually, script
from tests.kubernetes_requests import Workloads
from tests.testcluster import images
from tests.testcluster.control_plane import AUDIT_LOG
from tests.testcluster.layout import CHIPS_PER_NODE, TPU_NODES, TPU_POOL_LABELS

TELLS_ITS_PLACE = script(r"""
    import itertools, json
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    pod = os.environ["SPMD_SLICE_NUMBER"] + "-" + os.environ["SPMD_HOST_ID"]
    names = ("NUM_SLICES", "SLICE_ID", "COORDINATOR_ADDRESS")
    say(f"{pod} in attempt {attempt}:", host, *(os.environ[f"MEGASCALE_{n}"] for n in names))
    while not os.path.exists("finish"): time.sleep(0.1)
""")


@pytest.fixture
def three_pools(cluster):
    """Each is one node with room for both hosts of a v5e-8. Gives the spec of a job for them."""
    names = [node.name for node in TPU_NODES[:3]]

    def make(labels_by_node, chips):
        paths, room = [f"/api/v1/nodes/{name}" for name in names], {"google.com/tpu": str(chips)}
        for path in paths:
            cluster.send("PATCH", path, {"spec": {"unschedulable": None}})
            cluster.send("PATCH", f"{path}/status", {"status": {"capacity": room}})
        eventually(
            lambda: all(
                room.items() <= cluster.get(path)["status"]["allocatable"].items() for path in paths
            )
        )
        # Last, since a kubelet that knows the labels then knows the earlier changes too.
        relabel(cluster, labels_by_node)

    make({name: in_v5e_8(name) for name in names}, 2 * CHIPS_PER_NODE)
    yield {"accelerator": "v5e-8", "devicesPerHost": 4, "slices": 3}
    make(dict.fromkeys(names, TPU_POOL_LABELS), CHIPS_PER_NODE)


def resizes(status):
    return [(row["reason"], row["after"]) for row in status["resizes"]]


def test_a_job_starts_small_grows_and_outlives_its_first_slice(
    cluster, three_pools, namespace, spmdjob
):
    def runs_on(*members):
        attempt = job.reaches("Running", members=list(members))["attempt"]
        for rank, number in enumerate(members):
            for host in (0, 1):
                place = f"{2 * rank + host} {len(members)} {rank} job-{members[0]}-0.job\n"
                run.prints(f"{number}-{host} in attempt {attempt}: {place}")

    may_exec = {"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["get", "create"]}
    spmdjob.amend_rules(lambda rules: [*rules, may_exec])
    quota = f"{namespace.core}/resourcequotas/chips"
    namespace.kubectl("create", "quota", "chips", "--hard=requests.google.com/tpu=20")
    eventually(lambda: cluster.get(quota).get("status", {}).get("used"))
    restart = {"shrinkAfterSeconds": 3, "maxRestarts": 0}
    file = spmdjob.write(**three_pools, minSlices=2, command=TELLS_ITS_PLACE, restart=restart)
    run, job = spmdjob.start("run", file), namespace.job("job")
    eventually(lambda: cluster.get(job.path))
    runs_on(0, 1)
    job.says("on 2 of 3 slices; the job has exceeded quota: chips")
    assert sorted(job.pods()) == ["0-0", "0-1", "1-0", "1-1"]
    head, row = (line.split() for line in namespace.kubectl("get", "spmdjobs").splitlines())
    assert (row[head.index("SLICES")], row[head.index("SIZE")]) == ("3", "2")

    taken = {pod["spec"]["nodeName"] for pod in job.pods().values()}
    (free,) = {node.name for node in TPU_NODES[:3]} - taken
    namespace.kubectl("cordon", free)
    cluster.send("PATCH", quota, {"spec": {"hard": {"requests.google.com/tpu": "24"}}})
    job.says("job-2-0 must wait")
    assert "== job-[0-1]-[0-1] (4 hosts)" in spmdjob("exec", "job", "--", "true").out
    first_two = spmdjob.start("logs", "job", "--follow", "--max-hosts", "2")
    namespace.kubectl("uncordon", free)
    runs_on(0, 1, 2)
    first_two.prints("0-1 in attempt 1")

    uids, node = job.uids(), job.pods()["0-0"]["spec"]["nodeName"]
    cluster.kill(node)
    try:
        runs_on(1, 2)
        first_two.prints("1-1 in attempt 2")
        assert "on 2 of 3 slices (1-2), with the mesh data=16" in spmdjob("status", "job").out
        assert spmdjob("stacks", "job", "--json").out.count('"job-') == 4
    finally:
        cluster.start(node)
        eventually(lambda: not cluster.get(f"/api/v1/nodes/{node}")["spec"]["taints"][1:])
    runs_on(0, 1, 2)
    assert [host for host, uid in job.uids().items() if uid != uids[host]] == ["0-0", "0-1"]

    status = finished(job, namespace)
    assert resizes(status) == [("StartedSmall", 2), ("Grew", 3), ("Shrunk", 2), ("Grew", 3)]
    assert (status["attempt"], status["restarts"]) == (3, 0)
    assert {"StartedSmall", "Grew", "Shrunk"} <= job.events().keys()
    told = run.ends(0).err
    assert all(row["message"] in told for row in status["resizes"])
    # The quota never had to refuse a pod, as it would have the second of a slice.
    ours = (line for line in AUDIT_LOG.read_text().split("\n")[:-1] if namespace.core in line)
    asked = (entry for entry in map(json.loads, ours) if "dryRun" not in entry["requestURI"])
    made = [e for e in asked if (e["verb"], e["objectRef"]["resource"]) == ("create", "pods")]
    assert {entry["responseStatus"]["code"] for entry in made} - {409} == {201}


def submit_training(namespace, labels=None, **spec):
    for name in ("resizable.py", "tiny_model.py"):
        shutil.copy(Path(__file__).with_name(name), namespace.folder)
    restart = {"shrinkAfterSeconds": 2, "maxRestarts": 0, "standby": False}
    command = ["python", "resizable.py"]
    return namespace.submit(
        labels=labels, slices=3, image=images.JAX, command=command, restart=restart, **spec
    )


def trains(job, namespace, **attempts):
    """Such as `s0=2`, for slice 0 in its attempt 2."""
    members = [int(name[1:]) for name in attempts]
    job.reaches("Running", members=members)
    marks = [namespace.folder / f"trains.{name[1:]}.{n}" for name, n in attempts.items()]
    job.until(lambda: job.reaches() and all(mark.exists() for mark in marks))


def results(namespace):
    return [json.loads(path.read_text()) for path in namespace.folder.glob("result.*")]


def test_jax_trains_on_while_kueue_admits_and_evicts_slices(cluster, namespace, install_kueue):
    install_kueue()
    workloads = Workloads(cluster, namespace.name)
    job = submit_training(namespace, {"kueue.x-k8s.io/queue-name": "team"}, minSlices=1)
    job.until(lambda: workloads.pods() == {None: 1})
    workloads.admit(None)
    job.until(lambda: workloads.pods() == {None: 1, 1: 1, 2: 1})
    trains(job, namespace, s0=0)
    workloads.admit(2)
    trains(job, namespace, s0=1, s2=1)
    job.until(lambda: workloads.holding("PodsReady") == {None, 2})

    uid = job.uids()["0-0"]
    workloads.evict(2)
    trains(job, namespace, s0=2)
    job.until(lambda: workloads.holding("QuotaReserved") == {None})
    assert job.uids() == {"0-0": uid}
    status = finished(job, namespace)
    job.until(lambda: workloads.holding("Finished") == {None, 1, 2})

    assert resizes(status) == [("StartedSmall", 1), ("Grew", 2), ("Shrunk", 1)]
    assert (status["failures"], [row["stepsLost"] for row in status["attempts"][1:]]) == (
        [],
        [0, 0],
    )
    (result,) = results(namespace)
    ids = (range(1, 101)[step % 9 * 12 :][:12] for step in range(result["step"] + 1))
    assert result["total"] == sum(n * sum(rows) for n, rows in enumerate(ids, 1)) % 1_000_003


def test_islands_go_on_without_one_that_is_deleted_or_cut_off(cluster, namespace, spmdjob):
    tpu_nodes = {"tolerations": [{"key": "google.com/tpu", "operator": "Exists"}]}
    apart = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "labelSelector": {}}
    apart |= {"whenUnsatisfiable": "DoNotSchedule"}
    apart["labelSelector"] = {"matchLabels": {"spmdjob.dev/job": "job"}}
    template = namespace.template(**tpu_nodes, topologySpreadConstraints=[apart])
    job = submit_training(
        namespace, minSlices=2, islands=True, encryptIslands=True, template=template
    )
    trains(job, namespace, s0=0, s1=0, s2=0)

    cluster.send("DELETE", f"{job.pod_path('0-0')}?gracePeriodSeconds=1")
    trains(job, namespace, s0=1, s1=0, s2=0)

    with partitioned(cluster, *(job.pods()[f"{island}-0"] for island in (2, 0, 1))):
        step = job.until(lambda: (s := job.reaches())["islands"][2]["attempt"] and s)["step"]
        job.until(lambda: (job.reaches().get("step") or 0) > step + 2)
    job.until(lambda: job.reaches() and any(namespace.folder.glob("trains.2.[1-9]*")))

    status = finished(job, namespace)
    assert [island["attempt"] for island in status["islands"][:2]] == [1, 0]
    assert [island["attempts"][-1]["resumedFrom"] for island in status["islands"]][::2] == [
        "Island"
    ] * 2
    assert [(f["slice"], f["kind"]) for f in status["failures"]][:2] == [
        (0, "Infrastructure"),
        (2, "Infrastructure"),
    ]
    assert (status["failures"][1]["reason"], status["restarts"]) == ("CutOff", 0)
    ends = [(result["step"], result["weights"]) for result in results(namespace)]
    assert ends == [ends[0]] * 3
    assert any(ends[0][1])
    refusal = spmdjob("logs", "job", "--slice", "1", "--attempt", "1", code=2).err
    assert "no attempt 1 on those islands; its last is 0" in refusal
