"""The Kubernetes objects of a job. All are owned by it, so deleting it removes them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from spmd_supervisor import wire
from spmd_supervisor.launch import POD_UID_VARIABLE, SECRET_VARIABLE, Launch, attempt_variables
from spmdjob.api.accelerators import topology_text
from spmdjob.api.base import API_VERSION, GROUP, KIND, Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import FIRST_HOST, HostId, Shape
from spmdjob.api.spec import EnvVar
from spmdjob.api.status import Status
from spmdjob.gang import template, variables

JOB_LABEL = f"{GROUP}/job"
JOB_UID_LABEL = f"{GROUP}/job-uid"
SLICE_LABEL = f"{GROUP}/slice"
HOST_LABEL = f"{GROUP}/host"
FIRST_ATTEMPT_ANNOTATION = f"{GROUP}/first-attempt"
INSTALLER = "spmdjob-install"
PYTHON = "python3"

_TPU = "google.com/tpu"
_FOLDER = "/spmdjob"
_SHM_SIZE = "32Gi"
_NO_UID = "00000000-0000-0000-0000-000000000000"


@dataclass(frozen=True)
class Installer:
    """The image from which each pod copies the supervisor: the operator's own."""

    image: str
    pull_policy: str = "IfNotPresent"


def spec_problem(job: SPMDJob) -> str | None:
    """What is wrong with the parts of a job that the API server cannot check."""
    try:
        template.check_template(job.spec.template or {})
        pod(job, FIRST_HOST, Installer("any"))
    except template.TemplateError as error:
        return str(error)
    try:
        re.compile(job.spec.progress.step_pattern or "")
    except (re.error, OverflowError, RecursionError) as error:
        return f"progress.stepPattern is not a regular expression: {error}"
    return None


def all_objects(job: SPMDJob, installer: Installer, secret_value: str) -> Iterator[Json]:
    shape = job.spec.shape
    yield service(job)
    yield secret(job, secret_value)
    for slice_id in range(shape.slices):
        yield from slice_objects(job, slice_id)
    for host in shape.host_ids():
        yield pod(job, host, installer)


def service(job: SPMDJob) -> Json:
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {JOB_UID_LABEL: _uid(job)},
    }
    return _object(job, "Service", job.name) | {"spec": spec}


def secret(job: SPMDJob, value: str) -> Json:
    body = {"immutable": True, "stringData": {"secret": value}}
    return _object(job, "Secret", _secret_name(job)) | body


def slice_objects(job: SPMDJob, slice_id: int) -> Iterator[Json]:
    """A slice's host list is stored once. In each pod, it would make storage grow as the square."""
    if data := variables.host_lists(job.name, job.spec.shape, slice_id):
        body = {"immutable": True, "data": data}
        yield _object(job, "ConfigMap", _host_list_name(job, slice_id)) | body


def pod(job: SPMDJob, host: HostId, installer: Installer) -> Json:
    status = job.status or Status()
    user = job.spec.template or {}
    user_pod = user.get("spec") or {}
    manifest = _object(job, "Pod", host.name(job.name))
    manifest["metadata"]["labels"] |= {SLICE_LABEL: str(host.slice), HOST_LABEL: str(host.host)}
    manifest["metadata"]["annotations"] = {
        FIRST_ATTEMPT_ANNOTATION: str(status.attempt),
        "kubectl.kubernetes.io/default-container": template.MAIN,
    }
    main = _main_container(job, host, status.attempt)
    manifest["spec"] = {
        "hostname": host.name(job.name),
        "subdomain": job.name,
        "restartPolicy": "Never",
        "automountServiceAccountToken": "serviceAccountName" in user_pod,
        # Service links would turn a Service called tpu or spmd into variables that look like ours.
        "enableServiceLinks": False,
        **({"dnsPolicy": "ClusterFirstWithHostNet"} if user_pod.get("hostNetwork") else {}),
        **_placement(job.spec.shape, status.recovery.avoided_nodes),
        "initContainers": [_install_container(installer)],
        "containers": [main],
        "volumes": [
            {"name": "spmdjob", "emptyDir": {}},
            # A container's usual 64 MB kills a loader's workers with a bus error.
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": _SHM_SIZE}},
        ],
    }
    manifest = template.overlay(manifest, user)
    # The template's variables are among these already, escaped.
    manifest["spec"]["containers"][0]["env"] = main["env"]
    return manifest


def launch(devices: int, injected: list[str], declared: list[EnvVar], **rest: object) -> Launch:
    opaque = [entry.name for entry in declared if entry.value_from is not None]
    names = [entry.name for entry in declared]
    return Launch(devices, injected, names, opaque, **rest)  # type: ignore[arg-type]


def _main_container(job: SPMDJob, host: HostId, attempt: int) -> Json:
    shape = job.spec.shape
    declared = template.declared_env(job.spec)
    injected = _injected_env(job, host, attempt)
    setup = launch(
        shape.devices_per_host,
        [entry.name for entry in injected],
        declared,
        env_from=bool(template.main_container(job.spec.template or {}).get("envFrom")),
    )
    private = [
        _reference(SECRET_VARIABLE, secretKeyRef={"name": _secret_name(job), "key": "secret"}),
        _reference(POD_UID_VARIABLE, fieldRef={"fieldPath": "metadata.uid"}),
    ]
    env = {entry.name: entry for entry in [*injected, *private, *declared]}
    supervisor = f"{_FOLDER}/spmd_supervisor/__main__.py"
    return {
        "name": template.MAIN,
        "image": job.spec.image,
        "command": [PYTHON, "-I", "-S", supervisor, setup.to_json()],
        "args": [_escape(word) for word in job.spec.command],
        "env": [_env_entry(entry) for entry in env.values()],
        **_hardware(shape),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "spmdjob", "mountPath": _FOLDER},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
    }


def _injected_env(job: SPMDJob, host: HostId, attempt: int) -> list[EnvVar]:
    shape = job.spec.shape
    literal = (
        variables.job_variables(job, shape, host)
        # The supervisor sets these again for each later attempt.
        | attempt_variables(attempt, variables.coordinator(job.name, attempt))
        | variables.hardware_variables(job.name, shape, host)
    )
    source = _host_list_name(job, host.slice)
    return [
        *(EnvVar.model_construct(name=name, value=value) for name, value in literal.items()),
        *(
            _reference(name, configMapKeyRef={"name": source, "key": name})
            for name in variables.host_list_suffixes(shape)
        ),
    ]


def _reference(name: str, **source: Json) -> EnvVar:
    return EnvVar.model_construct(name=name, value_from=source)


def _env_entry(entry: EnvVar) -> Json:
    if entry.value_from is not None:
        return {"name": entry.name, "valueFrom": entry.value_from}
    return {"name": entry.name, "value": _escape(entry.value or "")}


def _escape(text: str) -> str:
    """Make the kubelet pass text on as it is. The supervisor expands it, for each attempt."""
    return text.replace("$", "$$")


def _hardware(shape: Shape) -> Json:
    ports = {"supervisor": wire.PORT}
    resources = {}
    if shape.tpu is not None:
        # GKE collects the TPU's metrics only from a declared port.
        ports |= {"tpu": variables.TPU_PORT, "tpu-metrics": variables.TPU_METRICS_PORT}
        ports |= {"megascale": variables.MEGASCALE_PORT} if shape.slices > 1 else {}
        chips = str(shape.tpu.chips_per_host)
        resources = {"resources": {"requests": {_TPU: chips}, "limits": {_TPU: chips}}}
    return {"ports": [{"name": n, "containerPort": port} for n, port in ports.items()]} | resources


def _placement(shape: Shape, avoided_nodes: list[str]) -> Json:
    placement: Json = {}
    if shape.tpu is not None:
        placement["nodeSelector"] = {
            "cloud.google.com/gke-tpu-accelerator": shape.tpu.node_label,
            "cloud.google.com/gke-tpu-topology": topology_text(shape.tpu.topology),
        }
        placement["tolerations"] = [{"key": _TPU, "operator": "Exists", "effect": "NoSchedule"}]
    if avoided_nodes:
        # Preferred, not required: the fault may be the script's, and there may be no other node.
        others = [
            {"key": "metadata.name", "operator": "NotIn", "values": [n]} for n in avoided_nodes
        ]
        terms = [{"weight": 100, "preference": {"matchFields": others}}]
        placement["affinity"] = {
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}
        }
    return placement


def _install_container(installer: Installer) -> Json:
    return {
        "name": INSTALLER,
        "image": installer.image,
        "imagePullPolicy": installer.pull_policy,
        "command": ["python", "-m", "spmd_supervisor.install", _FOLDER],
        "resources": {
            "requests": {"cpu": "10m", "memory": "32Mi"},
            "limits": {"cpu": "1", "memory": "128Mi"},
        },
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 65532,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "spmdjob", "mountPath": _FOLDER}],
    }


def _object(job: SPMDJob, kind: str, name: str) -> Json:
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.name, "uid": _uid(job)}
    metadata = {
        "name": name,
        **({"namespace": job.metadata.namespace} if job.metadata.namespace else {}),
        "labels": {JOB_LABEL: job.name, JOB_UID_LABEL: _uid(job)},
        "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
    }
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata}


def _uid(job: SPMDJob) -> str:
    return job.metadata.uid or _NO_UID


# These names hold part of the UID, so that one that exists is this job's and need not be read.
def _secret_name(job: SPMDJob) -> str:
    return f"{job.name}-{_uid(job)[:8]}"


def _host_list_name(job: SPMDJob, slice_id: int) -> str:
    return f"{job.name}-{_uid(job)[:8]}-slice-{slice_id}"
