"""A job that cannot start says why, and holds up no other."""

from tests.jobs import env, eventually, script
from tests.testcluster import images


def test_jobs_that_cannot_start_say_why_while_a_good_one_succeeds(namespace):
    def with_pod(**pod):
        return {"template": {"spec": pod}}

    secret = [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "k"}}}]
    setup = {"name": "setup", "image": images.NO_PYTHON, "command": ["sh", "-c", "echo no; exit 7"]}
    waiting = {
        "cannot pull the image localhost/misspelt:dev": {"image": "localhost/misspelt:dev"},
        "no usable node pool has gke-tpu-accelerator=tpu-v5p-slice": {"accelerator": "v5p-128"},
        "cannot be scheduled: 0/5 nodes are available: 1 Insufficient cpu": with_pod(
            containers=[{"name": "main", "resources": {"requests": {"cpu": 999}}}]
        ),
        'serviceaccount "absent" not found': with_pod(serviceAccountName="absent"),
        'secret "absent" not found': {"env": secret},
    }
    failing = {
        'unknown field "spec.nodeSelecter"': with_pod(nodeSelecter={"a": "b"}),
        "spec.dnsPolicy: Unsupported value": with_pod(dnsPolicy="Sometimes"),
        "name it main": with_pod(containers=[{"name": "trainer"}]),
        "progress.stepPattern is not a regular expression": {"progress": {"stepPattern": "("}},
        f"the image {images.NO_PYTHON} has no python3": {"image": images.NO_PYTHON},
        "'python train.py' was not found": {"command": ["python train.py"]},
        "its container setup exited with code 7": with_pod(initContainers=[setup])
        | {"restart": {"maxRestarts": 1}},
    }
    jobs = {
        words: namespace.submit(f"bad{index}", **spec)
        for index, (words, spec) in enumerate((waiting | failing).items())
    }
    good = namespace.submit("good", hosts=2, command=script("pass"), env=env(A="b"))

    good.reaches("Succeeded")
    for words in waiting:
        status = jobs[words].says(words)
        assert status["phase"] in ("Pending", "Starting")
        jobs[words].until(lambda job=jobs[words], reason=status["reason"]: reason in job.events())
    for words in failing:
        status = jobs[words].reaches("Failed")
        assert words in status["message"]
        assert status["restarts"] == ("setup" in words)
        jobs[words].frees_its_chips()


def test_no_process_starts_until_the_last_host_is_admitted(cluster, namespace):
    quotas = f"{namespace.core}/resourcequotas"
    cluster.send("POST", quotas, {"metadata": {"name": "few"}, "spec": {"hard": {"pods": "1"}}})
    # A quota limits nothing until its controller has given it a status.
    eventually(lambda: cluster.get(f"{quotas}/few").get("status", {}).get("used"))
    job = namespace.submit(hosts=2, command=script("touch(f'ran{host}')"))
    assert job.says("exceeded quota: few")["reason"] == "OverQuota"
    job.until(lambda: [pod["status"]["phase"] for pod in job.pods().values()] == ["Running"])
    assert list(namespace.folder.iterdir()) == []

    cluster.send("DELETE", f"{quotas}/few")
    job.reaches("Succeeded")
    assert sorted(path.name for path in namespace.folder.iterdir()) == ["ran0", "ran1"]


def test_someone_elses_service_is_named_and_left_alone(cluster, namespace):
    theirs = {"metadata": {"name": "job"}, "spec": {"ports": [{"port": 80}]}}
    uid = cluster.send("POST", f"{namespace.core}/services", theirs)["metadata"]["uid"]
    job = namespace.submit()
    job.says("a Service named job exists that is not this job's")
    assert [service["metadata"]["uid"] for service in namespace.items("services")] == [uid]
    assert job.pods() == {}
