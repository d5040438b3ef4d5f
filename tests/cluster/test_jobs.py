"""What a user sees of a job that runs on real kubelets, from `kubectl apply` to deletion."""

import json
import re
import sys

import yaml

from tests.cluster.client import Job
from tests.jobs import env, eventually, losses, script
from tests.testcluster import images
from tests.testcluster.commands import run
from tests.testcluster.layout import ROOT

NO_RESTARTS = {"maxRestarts": 0}


def test_the_example_trains_on_four_kubelets_and_leaves_only_its_logs(cluster, namespace):
    namespace.kubectl("apply", "--filename=examples/lm/job.yaml")
    job = Job(namespace, "lm")
    namespace.kubectl("wait", "spmdjob/lm", "--for=condition=Finished", "--timeout=10m")
    namespace.kubectl("wait", "spmdjob/lm", "--for=condition=Complete", "--timeout=0")
    job.frees_its_chips()

    pods = job.pods()
    assert {pod["spec"]["nodeName"] for pod in pods.values()} == {f"tpu-{n}" for n in (1, 2, 3, 4)}
    assert {pod["status"]["phase"] for pod in pods.values()} == {"Succeeded"}
    log = namespace.kubectl("logs", "lm-0-0")
    assert "Hosts: 4, devices: 16" in log
    seen = losses(log)
    assert seen[max(seen)] < 0.7 * seen[0]
    assert job.status["step"] == max(seen)
    assert 0 < job.status["goodput"] < 1
    job.until(lambda: {"Started", "Succeeded"} <= job.events().keys())
    row = namespace.kubectl("get", "spmdjobs", "--no-headers").split()
    assert row[:4] == ["lm", "Succeeded", "v5e-16", "1"]

    namespace.kubectl("delete", "spmdjob", "lm")
    kinds = ("pods", "services", "secrets", "configmaps")

    def left():
        return [item["metadata"]["name"] for kind in kinds for item in namespace.items(kind)]

    eventually(lambda: left() == ["kube-root-ca.crt"], explain=left)


def test_a_bare_initialize_works_in_a_stock_image_with_no_api_rights(namespace):
    job = namespace.submit(
        image=images.STOCK_JAX,
        hosts=2,
        devicesPerHost=2,
        restart=NO_RESTARTS,
        command=script("""
            import jax
            from jax.experimental import multihost_utils
            jax.distributed.initialize()
            say("gathered", multihost_utils.process_allgather(host + 10), jax.device_count())
            say("token", os.path.exists("/var/run/secrets/kubernetes.io"))
            import spmd.jax
            say("runtime from", spmd.__file__)
        """),
    )
    job.reaches("Succeeded")
    job.frees_its_chips()
    log = job.log("0-1")
    assert "gathered [10 11] 4" in log
    assert "token False" in log
    assert "runtime from /spmdjob/spmd/" in log


def test_an_images_own_runtime_wins_and_it_holds_no_kubernetes_client(namespace):
    body = """
        import importlib.util, spmd
        print(spmd.__file__, [importlib.util.find_spec(name) for name in ("kopf", "kubernetes")])
    """
    job = namespace.submit(image=images.JAX, command=script(body))
    job.reaches("Succeeded")
    job.frees_its_chips()
    assert job.log("0-0").startswith("/opt/venv/")
    assert job.log("0-0").endswith(" [None, None]\n")


def test_each_host_of_two_slices_is_told_who_it_is(namespace, two_host_pools):
    report = script("""
        import json, socket
        shm = os.statvfs("/dev/shm")
        json.dump({
            "env": dict(os.environ), "arguments": sys.argv[1:], "name": socket.gethostname(),
            "shm": shm.f_blocks * shm.f_frsize, "parent": os.getppid(),
        }, open(f"{host}.json", "w"))
    """)
    jobsets_index = "metadata.annotations['jobset.sigs.k8s.io/job-index']"
    hostile = ["a b; `c` 'd' \"e\"", "$(NOPE) $$(SPMD_JOB) $HOME $", "{{ .f }} %s \\n é"]
    job = namespace.submit(
        "two",
        **two_host_pools,
        slices=2,
        checkpointDir="/shared/$(SPMD_JOB)",
        command=[*report, "--id=$(SPMD_PROCESS_ID)", "$(OUT)", *hostile],
        env=[
            *env(OUT="$(TPU_WORKER_ID)@$(SPMD_ATTEMPT)", PYTHONPATH="/mine", MEGASCALE_PORT="9000"),
            *env(PEER="$(SPMD_COORDINATOR_PORT) on $(SPMD_COORDINATOR_HOST)"),
            {"name": "JOB_INDEX", "valueFrom": {"fieldRef": {"fieldPath": jobsets_index}}},
        ],
    )
    job.reaches("Succeeded")
    seen = json.loads((namespace.folder / "2.json").read_text())
    assert (seen["name"], seen["parent"]) == ("two-1-0", 1)
    assert seen["arguments"] == [
        "--id=2",
        "0@0",
        hostile[0],
        "$(NOPE) $(SPMD_JOB) $HOME $",
        hostile[2],
    ]
    assert seen["shm"] > 2**30
    expected = {
        "SPMD_JOB": "two",
        "SPMD_ATTEMPT": "0",
        "SPMD_COORDINATOR": "two-0-0.two:8600",
        "SPMD_NUM_PROCESSES": "4",
        "SPMD_PROCESS_ID": "2",
        "SPMD_NUM_SLICES": "2",
        "SPMD_SLICE_ID": "1",
        "SPMD_HOST_ID": "0",
        "SPMD_HOSTS_PER_SLICE": "2",
        "PEER": "8600 on two-0-0.two",
        "JOB_INDEX": "1",
        "SPMD_MESH": '[{"name":"data","size":-1}]',
        "SPMD_CHECKPOINT_DIR": "/shared/$(SPMD_JOB)",
        "JAX_COORDINATOR_ADDRESS": "two-0-0.two:8600",
        "JAX_NUM_PROCESSES": "4",
        "JAX_PROCESS_ID": "2",
        "JOB_COMPLETION_INDEX": "2",
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "two-1-0.two,two-1-1.two",
        "MEGASCALE_NUM_SLICES": "2",
        "MEGASCALE_SLICE_ID": "1",
        "MEGASCALE_COORDINATOR_ADDRESS": "two-0-0.two",
        "MEGASCALE_PORT": "9000",
        "PJRT_DEVICE": "TPU",
        "PYTHONPATH": "/spmdjob/spmd_supervisor/startup:/mine",
        "PYTHONUNBUFFERED": "1",
        "SPMD_SUPERVISOR_SECRET": None,
    }
    assert {name: seen["env"].get(name) for name in expected} == expected


def test_the_operator_creates_what_render_prints(namespace, tmp_path):
    job = namespace.submit(accelerator="v5e-16", command=script("forever()"))
    job.reaches("Running")
    (tmp_path / "job.yaml").write_text(namespace.kubectl("get", "spmdjob/job", "--output=yaml"))
    rendered = run(sys.executable, "-m", "spmdjob", "render", tmp_path / "job.yaml", cwd=ROOT)
    uid = namespace.cluster.get(job.path)["metadata"]["uid"]
    rendered = rendered.replace("00000000-0000-0000-0000-000000000000", uid)
    objects = list(yaml.safe_load_all(rendered.replace("job-00000000", f"job-{uid[:8]}")))
    assert [o["kind"] for o in objects] == ["Service", "Secret", "ConfigMap", *["Pod"] * 4]
    for wanted in objects:
        path = f"{namespace.core}/{wanted['kind'].lower()}s/{wanted['metadata']['name']}"
        wanted.pop("stringData", None)
        wanted.get("spec", {}).pop("schedulingGates", None)  # Lifted by now.
        assert_contains(namespace.cluster.get(path), wanted)


def assert_contains(stored, wanted):
    """The server adds defaults, and appends tolerations."""
    if isinstance(wanted, dict):
        for key, value in wanted.items():
            assert_contains(stored[key], value)
    elif isinstance(wanted, list):
        for pair in zip(stored[: len(wanted)], wanted, strict=True):
            assert_contains(*pair)
    else:
        assert stored == wanted


def test_a_failing_host_stops_the_others_and_is_named(namespace):
    job = namespace.submit(
        accelerator="v5e-16",
        restart=NO_RESTARTS,
        command=script("""
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            print("host", host, "is up")
            touch(f"up{host}")
            until("up0", "up1", "up2", "up3")
            if host == 2: raise ValueError("bad batch")
            forever()
        """),
    )
    status = job.reaches("Failed")
    node = job.pods()["0-2"]["spec"]["nodeName"]
    assert status["message"] == f"host job-0-2 on node {node} failed: ValueError: bad batch"
    (failure,) = status["failures"]
    assert (failure["kind"], failure["slice"], failure["host"]) == ("Workload", 0, 2)
    assert failure["message"].startswith("Traceback")
    job.until(lambda: job.events().get("Exception") == status["message"])
    namespace.kubectl("wait", "spmdjob/job", "--for=condition=Failed", "--timeout=0")
    job.frees_its_chips()
    assert job.log("0-0") == "host 0 is up\n"
    assert "ValueError: bad batch" in job.log("0-2")


def test_a_sidecar_does_not_keep_a_finished_jobs_pod_alive(namespace):
    sidecar = {"name": "proxy", "image": images.NO_PYTHON, "command": ["sleep", "100000"]}
    template = namespace.template(containers=[sidecar], terminationGracePeriodSeconds=1)
    job = namespace.submit(command=script("print('done')"), template=template)
    job.reaches("Succeeded")
    job.frees_its_chips()
    assert job.log("0-0") == "done\n"


def test_a_job_runs_under_the_restricted_pod_security_level(cluster, namespace):
    level = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    cluster.send("PATCH", namespace.core, level)
    locked = {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    user = {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}
    pod = {"securityContext": user, "containers": [{"name": "main", "securityContext": locked}]}
    job = namespace.submit(
        command=script("raise KeyError(os.getuid())"), template={"spec": pod}, restart=NO_RESTARTS
    )
    assert job.reaches("Failed")["message"].endswith("KeyError: 1000")


def test_default_pods_pass_the_baseline_level_and_the_hardware_check_passes(
    cluster, namespace, two_host_pools
):
    level = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}}
    cluster.send("PATCH", namespace.core, level)
    spec = yaml.safe_load((ROOT / "examples/hardware-check/job.yaml").read_text())["spec"]
    job = namespace.submit(**spec | two_host_pools | {"template": None})
    assert job.reaches("Succeeded")["restarts"] == 1
    nodes = {host: pod["spec"]["nodeName"] for host, pod in job.pods().items()}
    assert {nodes["0-0"], nodes["0-1"]} in ({"tpu-1", "tpu-2"}, {"tpu-3", "tpu-4"})
    job.frees_its_chips()
    report = "".join(job.log(host) for host in nodes)
    assert "All 7 checks passed on cpu" in report


def test_a_suspended_job_resumes_from_its_checkpoint_on_more_slices(namespace):
    job = namespace.submit(
        image=images.JAX,
        command=["python", "/app/examples/resume/train.py", "--epochs", "100000"],
        checkpointDir="/shared/checkpoints",
    )
    job.until(lambda: "step 25 " in job.log("0-0"))
    job.patch(suspend=True)
    job.reaches("Suspended")
    saved = max(int(path.name) for path in (namespace.folder / "checkpoints").glob("[0-9]*"))
    epochs = str(saved // 32 + 2)
    command = ["python", "/app/examples/resume/train.py", "--epochs", epochs]
    job.patch(suspend=False, slices=2, command=command, mesh=[{"name": "rows", "size": 2}])
    assert job.reaches("Succeeded")["restarts"] == 0
    job.frees_its_chips()
    assert re.findall(r"Hosts: 2, steps already done: (\d+)", job.log("0-0")) == [str(saved + 1)]


def test_a_name_can_be_used_again_at_once(cluster, namespace):
    stubborn = script("signal.signal(signal.SIGTERM, signal.SIG_IGN); touch('up'); until('go')")
    first = namespace.submit(hosts=2, command=stubborn)
    first.until((namespace.folder / "up").exists)
    cluster.send("DELETE", first.path)
    second = namespace.submit(hosts=2, command=script("print('second')"))
    second.says("exists that is not this job's")
    (namespace.folder / "go").touch()
    assert second.reaches("Succeeded")["attempt"] == 0
    second.frees_its_chips()
    assert second.log("0-1") == "second\n"
