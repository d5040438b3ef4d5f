"""Failures that only a cluster has: what is replaced, what is charged, and what is left alone."""

import socket

from tests.cluster.labels import relabel
from tests.cluster.network import cut_off
from tests.cluster.obedient import OBEDIENT, finished, running
from tests.jobs import eventually, script
from tests.testcluster.layout import CACHING_DNS, NODES
from tests.testcluster.lifecycle import OPERATOR_NAMESPACE


def replaced(before, after):
    return sorted(host for host in before if before[host] != after[host])


def causes(status):
    return [(f["kind"], f["reason"], f.get("slice"), f.get("host")) for f in status["failures"]]


def test_an_exception_restarts_the_processes_and_keeps_the_pods(namespace):
    job = namespace.submit(hosts=3, command=OBEDIENT, progress={"stepPattern": r"step (\d+)"})
    uids = running(job, namespace, 0, 3)
    lock = ["exec", "job-0-0", "--", "sh", "-c"]
    namespace.kubectl(*lock, "mkdir -p /tmp; touch /tmp/libtpu_lockfile")
    (namespace.folder / "fail0.1").touch()
    assert running(job, namespace, 1, 3) == uids
    namespace.kubectl(*lock, "test ! -e /tmp/libtpu_lockfile")
    status = finished(job, namespace)
    assert (status["restarts"], causes(status)) == (1, [("Workload", "Exception", 0, 1)])
    assert "RuntimeError: told to" in job.events()["Exception"]
    job.frees_its_chips()
    # The steps are on the other stream, whose lines may land anywhere among these.
    errors = [line for line in job.log("0-1").splitlines() if not line.startswith("step ")]
    assert "RuntimeError: told to\nspmdjob: attempt 1 starts" in "\n".join(errors)


def test_an_eviction_lets_all_save_and_the_new_pods_name_is_not_taken_from_a_cache(namespace):
    searches = [f"{namespace.name}.svc.cluster.local"]
    resolver = {"nameservers": [CACHING_DNS], "searches": searches}
    resolver["options"] = [{"name": "ndots", "value": "5"}]
    body = """
        import socket
        names = os.environ["TPU_WORKER_HOSTNAMES"].split(",")
        print("attempt", attempt, "sees", socket.gethostbyname(names[2]))
    """
    job = namespace.submit(
        accelerator="v5e-16",
        command=[*OBEDIENT[:2], script(body)[2] + OBEDIENT[2]],
        restart={"maxRestarts": 0},
        template=namespace.template(dnsPolicy="None", dnsConfig=resolver),
    )
    uids = running(job, namespace, 0, 4)
    old = job.pods()["0-2"]["status"]["podIP"]
    job.evict("0-2")
    assert replaced(uids, running(job, namespace, 1, 4)) == ["0-2"]
    new = job.pods()["0-2"]["status"]["podIP"]
    assert new != old
    job.until(lambda: "attempt 1 sees" in job.log("0-1"))
    assert f"attempt 1 sees {new}\n" in job.log("0-1")
    assert len(list(namespace.folder.glob("saved0.*"))) == 4
    status = finished(job, namespace)
    assert (status["restarts"], causes(status)) == (0, [("Infrastructure", "Evicted", 0, 2)])


def test_a_suspended_job_saves_frees_its_pods_and_resumes_for_nothing(namespace):
    job = namespace.submit(hosts=2, command=OBEDIENT, restart={"maxRestarts": 0})
    running(job, namespace, 0, 2)
    job.patch(suspend=True)
    job.reaches("Suspended", message="suspended until spec.suspend is false")
    assert job.pods() == {}
    assert len(list(namespace.folder.glob("saved0.*"))) == 2
    job.patch(suspend=False)
    running(job, namespace, 1, 2)
    status = finished(job, namespace)
    assert (status["restarts"], status["failures"]) == (0, [])


def test_a_maintenance_taint_makes_the_slice_save_and_move(cluster, namespace, two_host_pools):
    job = namespace.submit(**two_host_pools, command=OBEDIENT, restart={"maxRestarts": 0})
    running(job, namespace, 0, 2)
    before = [pod["spec"]["nodeName"] for pod in job.pods().values()]
    taint = "cloud.google.com/impending-node-termination:NoSchedule"
    cluster.run("kubectl", "taint", "node", before[1], taint)
    try:
        running(job, namespace, 1, 2)
    finally:
        cluster.run("kubectl", "taint", "node", before[1], f"{taint}-")
    assert not {pod["spec"]["nodeName"] for pod in job.pods().values()} & set(before)
    assert len(list(namespace.folder.glob("saved0.*"))) == 2
    assert causes(finished(job, namespace)) == [("Infrastructure", "Maintenance", 0, 1)]


def test_a_maintenance_label_alone_makes_a_job_save_and_keeps_its_pod_off_the_node(
    cluster, namespace
):
    job = namespace.submit(command=OBEDIENT, restart={"maxRestarts": 0})
    running(job, namespace, 0, 1)
    label = "cloud.google.com/active-node-maintenance"
    # It is the only node that takes this job.
    relabel(cluster, {"plain": {label: "ONGOING"}})
    try:
        job.reaches("Restarting", reason="Unschedulable")
        assert (namespace.folder / "saved0.0").exists()
    finally:
        # The waiting pod must not reach the kubelet before this change does.
        namespace.kubectl("cordon", "plain")
        relabel(cluster, {"plain": {label: None}})
        namespace.kubectl("uncordon", "plain")
    running(job, namespace, 1, 1)
    assert causes(finished(job, namespace)) == [("Infrastructure", "Maintenance", 0, 0)]


def test_a_pod_that_its_kubelet_refuses_is_replaced_for_nothing(cluster, namespace):
    template = namespace.template(nodeSelector={"example.com/absent": "true"})
    job = namespace.submit(command=OBEDIENT, restart={"maxRestarts": 0}, template=template)
    job.reaches(reason="NoSuchPool")
    uids = job.uids()
    # As a scheduler does that knows of a label before the kubelet.
    binding = {"metadata": {"name": "job-0-0"}, "target": {"name": "plain"}}
    cluster.send("POST", f"{job.pod_path('0-0')}/binding", binding)
    status = job.reaches(reason="NoSuchPool", attempt=1)
    assert replaced(uids, job.uids()) == ["0-0"]
    assert (status["restarts"], causes(status)) == (0, [("Infrastructure", "NodeAffinity", 0, 0)])


def test_a_deadline_gives_time_to_save_and_the_job_is_deleted_after_its_time(cluster, namespace):
    job = namespace.submit(hosts=2, command=OBEDIENT)
    running(job, namespace, 0, 2)
    job.patch(activeDeadlineSeconds=1)
    assert job.reaches("Failed")["reason"] == "DeadlineExceeded"
    assert len(list(namespace.folder.glob("saved0.*"))) == 2
    job.frees_its_chips()
    job.patch(ttlSecondsAfterFinished=5)
    eventually(lambda: cluster.get(job.path) is None and not job.pods())


def test_filling_its_own_disk_is_the_workloads_fault(namespace):
    limit = {"resources": {"limits": {"ephemeral-storage": "5Mi"}}}
    job = namespace.submit(
        command=script("open('/big', 'wb').write(os.urandom(20 * 2**20)); forever()"),
        restart={"maxRestarts": 0},
        template=namespace.template(limit),
    )
    status = job.reaches("Failed")
    assert causes(status) == [("Workload", "Evicted", 0, 0)]
    assert "ephemeral" in status["message"]


def test_a_killed_or_frozen_supervisor_loses_its_pod(cluster, namespace):
    template = namespace.template(terminationGracePeriodSeconds=1)
    job = namespace.submit(hosts=3, command=OBEDIENT, template=template)
    uids, pods = running(job, namespace, 0, 3), job.pods()
    cluster.signal_container(pods["0-2"], "main", "SIGSTOP")
    cluster.signal_container(pods["0-1"], "main", "SIGKILL")
    assert replaced(uids, running(job, namespace, 1, 3)) == ["0-1", "0-2"]
    status = finished(job, namespace)
    assert (status["restarts"], causes(status)) == (1, [("Workload", "ContainerExited", 0, 1)])


def test_silence_kills_nothing_and_status_names_the_network(cluster, namespace):
    progress = {"stepPattern": r"step (\d+)", "timeoutSeconds": 8}
    job = namespace.submit(accelerator="v5e-16", command=OBEDIENT, progress=progress)
    uids = running(job, namespace, 0, 4)
    with cut_off(cluster, *(name for name, node in NODES.items() if node.tpu)):
        status = job.says("job-0-2 and 1 more on TCP port 8460")
        assert "NetworkPolicy" in status["message"]
    job.reaches("Running", reason="Running")
    assert (finished(job, namespace)["attempt"], job.uids()) == (0, uids)


def test_a_pod_of_another_job_can_neither_order_a_supervisor_nor_read_it(namespace):
    job = namespace.submit(command=OBEDIENT)
    running(job, namespace, 0, 1)
    neighbour = namespace.submit(
        "neighbour",
        command=script(f"""
            import socket
            sys.path.append("/spmdjob")
            from spmd_supervisor.protocol import wire
            own = dict(v.split("=", 1) for v in open("/proc/1/environ").read().split("\\0") if v)
            claim = wire.Credentials(own["SPMD_SUPERVISOR_SECRET"], {job.uids()["0-0"]!r})
            stream = socket.create_connection(("job-0-0.job", wire.PORT)).makefile("rwb")
            nonce = wire.decode(wire.Challenge, stream.readline()).nonce
            stream.write(wire.encode(wire.Answer(1, claim.prove(wire.Answer, nonce), "n", 1)))
            stream.flush()
            print("heard", stream.readline())
        """),
    )
    neighbour.reaches("Succeeded")
    assert finished(job, namespace)["attempt"] == 0
    neighbour.frees_its_chips()
    assert neighbour.log("0-0").endswith("heard b''\n")


def test_a_failure_while_no_operator_or_api_server_runs_is_charged_once(
    cluster, namespace, spmdjob
):
    healthy = namespace.submit("healthy", command=script("print('started'); until('finish')"))
    job = namespace.submit(hosts=2, command=OBEDIENT)
    uids = running(job, namespace, 0, 2)
    healthy.until(lambda: healthy.log("0-0"))
    attached = spmdjob.start("wait", "job", "--tail=9999")
    attached.prints("step 0")

    def restarts():
        statuses = (pod["status"]["containerStatuses"][0] for pod in cluster.operators())
        return sum(status["restartCount"] for status in statuses)

    before = restarts()
    leader = cluster.get(f"/api/v1/namespaces/{OPERATOR_NAMESPACE}/pods/{cluster.leader()}")
    probes = (leader["status"]["podIP"], 8080)
    cluster.kill("apiserver")
    try:
        (namespace.folder / "fail0.0").touch()
        eventually(lambda: cluster.inside(is_closed, probes))  # It gives up the Lease by exiting.
        assert not list(namespace.folder.glob("up1.*")), "no attempt may start before its write"
    finally:
        cluster.start("apiserver")
        eventually(lambda: cluster.attempt("kubectl", "get", "--raw=/readyz").returncode == 0)

    assert running(job, namespace, 1, 2) == uids
    eventually(lambda: restarts() > before)
    status = finished(job, namespace)
    assert (status["restarts"], causes(status)) == (1, [("Workload", "Exception", 0, 0)])
    assert healthy.reaches("Succeeded")["attempt"] == 0
    assert healthy.log("0-0") == "started\n"
    assert "the API server answers again" in attached.ends(0).err
    prefixed = (line.partition(" | ") for line in attached.out.splitlines())
    shown = [text for hosts, _, text in prefixed if hosts.strip() != "job-0-0"]
    assert shown == job.log("0-1").splitlines(), "no line is lost or repeated"


def is_closed(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) != 0


def test_the_standby_takes_over_from_a_frozen_leader_which_then_steps_down(cluster, namespace):
    job = namespace.submit(hosts=2, command=OBEDIENT)
    running(job, namespace, 0, 2)
    name = cluster.leader()
    path = f"/api/v1/namespaces/{OPERATOR_NAMESPACE}/pods/{name}"
    leader = cluster.get(path)
    cluster.signal_container(leader, "operator", "SIGSTOP")
    try:
        (namespace.folder / "fail0.1").touch()
        running(job, namespace, 1, 2)
        assert cluster.leader() != name
    finally:
        cluster.signal_container(leader, "operator", "SIGCONT")

    def container(pod):
        return pod["status"]["containerStatuses"][0]["containerID"]

    eventually(lambda: container(cluster.get(path)) != container(leader))
    status = finished(job, namespace)
    assert (status["attempt"], status["restarts"]) == (1, 1)
