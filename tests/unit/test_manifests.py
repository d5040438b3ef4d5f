"""The objects that a job becomes."""

import copy
import subprocess
import sys
from dataclasses import replace

import pytest

from spmd_supervisor.command.environment import altered_identity, expand, prepare
from spmd_supervisor.protocol.setup import Setup
from spmdjob.api.shape import HostId
from spmdjob.api.status import Island, Recovery, Status
from spmdjob.pods import manifests
from spmdjob.pods.dns import Dns
from spmdjob.pods.scheduling import Site
from spmdjob.pods.variables import host_lists
from tests.jobs import env, job

SITE = Site("operator")


def pod(host=(0, 0), **spec):
    return manifests.pod(job(**spec), HostId(*host), SITE)


def main(manifest):
    return manifest["spec"]["containers"][0]


def tpu_variables(host=(0, 0), **spec):
    """With the values from the slice's ConfigMap filled in, as the kubelet would."""
    stored = manifests.host_list(job(**spec), host[0])["data"]
    entries = [e for e in main(pod(host, **spec))["env"] if e["name"][:3] in ("TPU", "MEG", "PJR")]
    return {e["name"]: e["value"] if "value" in e else stored[e["name"]] for e in entries}


def test_a_tpu_pod_asks_for_its_slices_nodes_and_all_their_chips():
    spec = pod(accelerator="v6e-8")["spec"]
    assert spec["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice",
        "cloud.google.com/gke-tpu-topology": "2x4",
    }
    assert spec["tolerations"] == [
        {"key": "google.com/tpu", "operator": "Exists", "effect": "NoSchedule"}
    ]
    chips = {"google.com/tpu": "8"}
    assert spec["containers"][0]["resources"] == {"requests": chips, "limits": chips}


def test_a_cpu_pod_asks_for_no_tpu():
    assert tpu_variables(hosts=2, slices=2) == {}
    assert not {"nodeSelector", "tolerations"} & pod()["spec"].keys()


def test_a_single_host_slice_leaves_its_identity_to_the_node():
    assert tpu_variables(accelerator="v4-8") == {"PJRT_DEVICE": "TPU"}


def test_one_slice_has_no_megascale_variables():
    assert tpu_variables((0, 1), accelerator="v4-16") == {
        "PJRT_DEVICE": "TPU",
        "TPU_WORKER_ID": "1",
        "TPU_WORKER_HOSTNAMES": "job-0-0.job,job-0-1.job",
    }


def test_tpu7x_also_gets_ports():
    assert tpu_variables((2, 1), accelerator="tpu7x-16", slices=3) == {
        "PJRT_DEVICE": "TPU",
        "TPU_WORKER_ID": "1",
        "TPU_WORKER_HOSTNAMES": "job-2-0.job,job-2-1.job",
        "TPU_PROCESS_ADDRESSES": "job-2-0.job:8471,job-2-1.job:8471",
        "TPU_PROCESS_PORT": "8471",
        "MEGASCALE_NUM_SLICES": "3",
        "MEGASCALE_SLICE_ID": "2",
        "MEGASCALE_COORDINATOR_ADDRESS": "job-0-0.job:8080",
        "MEGASCALE_PORT": "8080",
    }


def test_process_ids_cover_the_job_once():
    objects = manifests.all_objects(job(accelerator="v4-16", slices=3), SITE, "s")
    entries = [entry for o in objects if o["kind"] == "Pod" for entry in main(o)["env"]]
    assert [e["value"] for e in entries if e["name"] == "SPMD_PROCESS_ID"] == list("012345")


@pytest.mark.parametrize(
    ("capacity", "labels", "taints"),
    [
        ({"spot": True}, {"gke-spot": "true"}, ["gke-spot"]),
        ({"flexStart": True}, {"gke-flex-start": "true"}, ["gke-flex-start", "gke-queued"]),
        ({"reservation": "r"}, {"reservation-name": "r"}, []),
        (
            {"reservation": "projects/p/reservations/r", "placementPolicy": "fast"},
            {"reservation-name": "r", "reservation-project": "p", "placement-policy-name": "fast"},
            [],
        ),
    ],
)
def test_capacity_gives_gkes_selectors_and_tolerations(capacity, labels, taints):
    spec = pod(accelerator="nvidia-l4", capacity=capacity)["spec"]
    labels = {"gke-accelerator": "nvidia-l4"} | labels
    assert spec["nodeSelector"] == {f"cloud.google.com/{key}": labels[key] for key in labels}
    keys = [toleration["key"] for toleration in spec["tolerations"]]
    assert keys == ["nvidia.com/gpu", *(f"cloud.google.com/{taint}" for taint in taints)]


def as_the_supervisor_sees(container, **changed):
    setup = Setup.from_json(container["command"][-1])
    return setup, {entry["name"]: entry.get("value") for entry in container["env"]} | changed


@pytest.mark.parametrize(
    ("visible", "shares"),
    [({}, ["0,1", "2,3"]), ({"CUDA_VISIBLE_DEVICES": "a,b,c,d"}, ["a,b", "c,d"])],
)
def test_each_process_of_a_gpu_host_sees_its_own_devices(visible, shares):
    container = main(
        pod((0, 1), accelerator="nvidia-l4", hosts=2, devicesPerHost=4, processesPerHost=2)
    )
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    setup, inherited = as_the_supervisor_sees(container, **visible)
    seen = [prepare(setup, [], inherited, {}, index)[1] for index in range(2)]
    assert [one["CUDA_VISIBLE_DEVICES"] for one in seen] == shares
    assert [(one["JAX_PROCESS_ID"], one["JAX_NUM_PROCESSES"]) for one in seen] == [
        ("2", "4"),
        ("3", "4"),
    ]
    assert "JAX_PLATFORMS" not in seen[0]


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({}, None),
        ({"TPU_WORKER_ID": "0"}, "TPU_WORKER_ID arrived as '0', not '1'"),
        ({"MEGASCALE_NUM_SLICES": "3"}, "MEGASCALE_NUM_SLICES arrived as '3', not '2'"),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, "arrived as 'localhost', not 2 names"),
    ],
)
def test_tpu_variables_that_were_changed_on_the_way_are_named(changed, words):
    container = main(pod((1, 1), accelerator="v4-16", slices=2))
    arrived = as_the_supervisor_sees(container, **{"TPU_WORKER_HOSTNAMES": "a,b"} | changed)
    problem = altered_identity(*arrived)
    assert words in problem if words else problem is None


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
@pytest.mark.parametrize("accelerator", ["v5p-17920", "tpu7x-18432"])
def test_the_longest_name_allowed_is_the_longest_that_a_process_can_start_with(accelerator):
    shape = job(accelerator=accelerator).spec.shape
    name = "a" * shape.longest_name_for_host_lists
    dns = Dns.of(job(name, accelerator=accelerator))
    subprocess.run(["/bin/true"], env=host_lists(dns.name, shape, 0), check=True)
    longer = replace(dns, job_name=name + "a")
    with pytest.raises(OSError, match="too long"):
        subprocess.run(["/bin/true"], env=host_lists(longer.name, shape, 0), check=True)


def test_a_template_adds_to_the_pod_and_is_not_changed():
    template = {
        "metadata": {"labels": {"team": "a"}, "annotations": {"gke-gcsfuse/volumes": "true"}},
        "spec": {
            "serviceAccountName": "trainer",
            "nodeSelector": {"cloud.google.com/gke-spot": "true"},
            "tolerations": [{"key": "spot"}],
            "volumes": [{"name": "shm", "hostPath": {"path": "/dev/shm"}}],
            "containers": [
                {"name": "proxy", "image": "proxy"},
                {"name": "main", "resources": {"limits": {"memory": "1Gi"}}, "env": env(A="$2")},
            ],
        },
    }
    given = copy.deepcopy(template)
    manifest = pod(accelerator="v5e-4", template=template, env=env(A="1", B="b"))
    spec = manifest["spec"]
    assert template == given
    assert {"team", "spmdjob.dev/job"} <= manifest["metadata"]["labels"].keys()
    assert (len(spec["nodeSelector"]), len(spec["tolerations"])) == (3, 2)
    assert spec["automountServiceAccountToken"] is True
    assert spec["volumes"][1:] == given["spec"]["volumes"]
    assert [container["name"] for container in spec["containers"]] == ["main", "proxy"]
    assert main(manifest)["resources"]["limits"] == {"google.com/tpu": "4", "memory": "1Gi"}
    assert main(manifest)["env"][-2:] == env(A="$$2", B="b")


def test_a_node_that_kept_failing_is_avoided_beside_the_users_own_affinity():
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {}}
    base = job(template={"spec": {"affinity": {"nodeAffinity": required}}})
    status = Status(recovery=Recovery(avoided_nodes=["bad"]))
    manifest = manifests.pod(base.model_copy(update={"status": status}), HostId(0, 0), SITE)
    preferred, kept = manifest["spec"]["affinity"]["nodeAffinity"].values()
    assert preferred[0]["preference"]["matchFields"] == [
        {"key": "metadata.name", "operator": "NotIn", "values": ["bad"]}
    ]
    assert kept == {}


def test_a_pool_that_could_not_hold_the_slice_is_worse_than_a_node_that_kept_failing():
    status = Status(recovery=Recovery(avoided_nodes=["bad"], avoided_pools=["broken"]))
    manifest = manifests.pod(job().model_copy(update={"status": status}), HostId(0, 0), SITE)
    (preferred,) = manifest["spec"]["affinity"]["nodeAffinity"].values()
    weights = {kind: term["weight"] for term in preferred for kind in term["preference"]}
    assert weights["matchExpressions"] > 2 * weights["matchFields"]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ({"containers": []}, "it takes only metadata and spec"),
        ({"metadata": {"name": "x"}}, "template.metadata cannot have name"),
        ({"metadata": {"labels": {"spmdjob.dev/host": "1"}}}, "cannot set spmdjob.dev/host"),
        ({"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}}}, "to the job's labels"),
        ({"spec": "text"}, "template.spec must be a mapping"),
        ({"spec": {"hostname": "x"}}, "hostname cannot be set"),
        ({"spec": {"restartPolicy": "Always"}}, "must be Never"),
        ({"spec": {"volumes": {"a": 1}}}, "template.spec.volumes must be a list"),
        ({"spec": {"containers": [{"image": "x"}]}}, "needs a name"),
        ({"spec": {"containers": [{"name": "train"}]}}, "name it main"),
        ({"spec": {"containers": [{"name": "main", "args": []}]}}, "use spec.command"),
        ({"spec": {"containers": [{"name": "main", "env": env(SPMD_JOB="x")}]}}, "reserved"),
    ],
)
def test_a_template_that_would_break_the_pod_is_refused(template, words):
    assert words in manifests.spec_problem(job(template=template))


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("$(A)-$(A)", "1-1"),
        ("$$(A)", "$(A)"),
        ("$$$(A)", "$1"),
        ("$(B) $A $ $() $(A", "$(B) $A $ $() $(A"),
        ("$(AGAIN)", "$(A)"),
        ("$(echo $(A))", "$(echo $(A))"),
    ],
)
def test_references_expand_as_in_kubernetes(text, expanded):
    assert expand(text, {"A": "1", "AGAIN": "$(A)"}) == expanded


def test_a_variable_sees_earlier_ones_but_not_the_images_and_a_secret_stays_as_it_is():
    setup = Setup(1, ["SPMD_JOB"], ["A", "B", "TOKEN", "JAX_COORDINATOR_ADDRESS"], ["TOKEN"])
    inherited = {"SPMD_JOB": "j", "HOME": "/root", "JAX_COORDINATOR_ADDRESS": "mine:1"}
    inherited |= {"A": "$(SPMD_JOB)$(SPMD_ATTEMPT)$(B)", "B": "$(A)$(HOME)", "TOKEN": "$$(A)"}
    of_attempt = {"SPMD_ATTEMPT": "2", "JAX_COORDINATOR_ADDRESS": "ours:1"}
    command, seen = prepare(setup, ["$(B)", "$(TOKEN)"], inherited, of_attempt)
    assert command == ["j2$(B)$(HOME)", "$$(A)"]
    assert seen["JAX_COORDINATOR_ADDRESS"] == "mine:1"


def test_an_islands_pod_has_its_own_attempt_and_pools_and_no_megascale():
    avoiding = Recovery(wave=2, avoided_pools=["bad"])
    rows = [Island(slice=0, attempt=5), Island(slice=1, attempt=3, recovery=avoiding)]
    islands = job(accelerator="v3-8", slices=2, islands=True)
    islands = islands.model_copy(update={"status": Status(attempt=5, islands=rows)})
    first, second = (manifests.pod(islands, HostId(i, 0), Site("operator")) for i in (0, 1))
    notes = second["metadata"]["annotations"]
    assert (notes["spmdjob.dev/first-attempt"], notes["spmdjob.dev/round"]) == ("3", "2")
    assert ("bad" in str(first), "bad" in str(second)) == (False, True)
    assert "job-1-0.job:8603" in str(second)
    assert "megascale" not in str(second).lower()
