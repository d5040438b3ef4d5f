"""The Kubernetes objects of a job. All are owned by it, so deleting it removes them."""

import base64
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.setup import (
    POD_UID_VARIABLE,
    SECRET_VARIABLE,
    attempt_variables,
)
from spmdjob.api.base import API_VERSION, KIND, Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.revision import revision
from spmdjob.api.shape import FIRST_HOST, TPU_PORT, HostId, Shape
from spmdjob.api.spec import EnvVar
from spmdjob.api.status import Status
from spmdjob.api.template import (
    GRACE,
    MAIN,
    MAX_GRACE_SECONDS,
    TemplateError,
    declared_env,
    main_container,
)
from spmdjob.api.variables import job_variables, supervisor_setup
from spmdjob.pods import names, scheduling, template, variables
from spmdjob.pods.dns import Dns
from spmdjob.pods.scheduling import Site

INSTALLER = "spmdjob-install"
PYTHON = "python3"

_FOLDER = "/spmdjob"
SUPERVISOR = (PYTHON, "-I", "-S", f"{_FOLDER}/spmd_supervisor/__main__.py")
_CODE_FOLDER, _PARTS_FOLDER = "/code", "/code-parts"
_SHM_SIZE = "32Gi"


def spec_problem(job: SPMDJob) -> str | None:
    """What is wrong with the parts of a job that the API server cannot check."""
    try:
        pod(job, FIRST_HOST, Site("any"))
    except TemplateError as error:
        return str(error)
    words = [*job.spec.command, *(entry.value or "" for entry in declared_env(job.spec))]
    if any("\0" in word for word in words):
        return "command and env cannot hold a NUL character; in YAML, put \\0 in single quotes"
    try:
        re.compile(job.spec.progress.step_pattern or "")
    except wire.PATTERN_ERRORS as error:
        return f"progress.stepPattern is not a regular expression: {error}"
    return None


class Belonging(NamedTuple):
    """An object that a job's pods need. Its manifest is built only when that is asked for."""

    kind: str
    name: str
    manifest: Callable[[], Json]


def all_objects(job: SPMDJob, site: Site, secret_value: str) -> Iterator[Json]:
    yield from (one.manifest() for one in belongings(job, secret_value))
    for host in job.spec.shape.host_ids():
        yield pod(job, host, site)


def belongings(job: SPMDJob, secret_value: str) -> Iterator[Belonging]:
    dns, shape = Dns.of(job), job.spec.shape
    for number in dns.services:
        yield Belonging("Service", dns.service_name(number), partial(_service, job, number))
    yield Belonging("Secret", _secret_name(job), partial(_secret, job, secret_value))
    for slice_id in range(shape.slices) if shape.host_lists else ():
        name = _host_list_name(job, slice_id)
        yield Belonging("ConfigMap", name, partial(host_list, job, slice_id))


def _service(job: SPMDJob, number: int) -> Json:
    dns = Dns.of(job)
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {names.JOB_UID_LABEL: job.uid} | _service_label(dns, number),
    }
    return owned_object(job, "Service", dns.service_name(number)) | {"spec": spec}


def _service_label(dns: Dns, number: int) -> dict[str, str]:
    return {names.SERVICE_LABEL: str(number)} if dns.per_service else {}


def _secret(job: SPMDJob, value: str) -> Json:
    body = {"immutable": True, "stringData": {"secret": value}}
    return owned_object(job, "Secret", _secret_name(job)) | body


def host_list(job: SPMDJob, slice_id: int) -> Json:
    """A slice's host list is stored once. In each pod, it would make storage grow as the square."""
    data = variables.host_lists(Dns.of(job).name, job.spec.shape, slice_id)
    body = {"immutable": True, "data": data}
    return owned_object(job, "ConfigMap", _host_list_name(job, slice_id)) | body


def pod(job: SPMDJob, host: HostId, site: Site, pool: str | None = None) -> Json:
    """`pool` is the one that the host's slice is on already, if any."""
    job = job.for_slice(host.slice)
    status, dns = job.status or Status(), Dns.of(job)
    user = job.spec.template or {}
    template.check_template(user)
    user_pod = user.get("spec") or {}
    manifest = owned_object(job, "Pod", host.name(job.name))
    manifest["metadata"]["labels"] |= {
        names.SLICE_LABEL: str(host.slice),
        names.HOST_LABEL: str(host.host),
        **_service_label(dns, dns.service_of(host)),
    }
    manifest["metadata"]["annotations"] = {
        names.FIRST_ATTEMPT_ANNOTATION: str(status.attempt),
        names.WAVE_ANNOTATION: str(status.recovery.wave),
        names.REVISION_ANNOTATION: revision(job.spec),
        names.RELEASE_ANNOTATION: site.image,
        "kubectl.kubernetes.io/default-container": MAIN,
    }
    main = _main_container(job, host, status.attempt)
    manifest["spec"] = {
        "hostname": host.name(job.name),
        "subdomain": dns.service_name(dns.service_of(host)),
        "restartPolicy": "Never",
        "automountServiceAccountToken": "serviceAccountName" in user_pod,
        # Service links would turn a Service called tpu or spmd into variables that look like ours.
        "enableServiceLinks": False,
        **({"dnsPolicy": "ClusterFirstWithHostNet"} if user_pod.get("hostNetwork") else {}),
        "initContainers": [_install_container(site)],
        "containers": [main],
        "volumes": [
            {"name": "spmdjob", "emptyDir": {}},
            # A container's usual 64 MB kills a loader's workers with a bus error.
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": _SHM_SIZE}},
        ],
    }
    for layer in (_code_layer(job), *scheduling.layers(job, host, site, pool), user):
        manifest = template.overlay(manifest, layer)
    # The template's variables are among these already, escaped.
    manifest["spec"]["containers"][0]["env"] = main["env"]
    if isinstance(grace := user_pod.get(GRACE), int | float):
        manifest["spec"][GRACE] = min(grace, MAX_GRACE_SECONDS)
    return manifest


def _main_container(job: SPMDJob, host: HostId, attempt: int) -> Json:
    shape = job.spec.shape
    declared = declared_env(job.spec)
    injected = _injected_env(job, host, attempt)
    setup = supervisor_setup(
        shape,
        [entry["name"] for entry in injected],
        declared,
        env_from=bool(main_container(job.spec.template or {}).get("envFrom")),
    )
    private = [
        _reference(SECRET_VARIABLE, secretKeyRef={"name": _secret_name(job), "key": "secret"}),
        _reference(POD_UID_VARIABLE, fieldRef={"fieldPath": "metadata.uid"}),
        # A copy of a host's snapshots is kept on another node.
        _reference("SPMD_NODE", fieldRef={"fieldPath": "spec.nodeName"}),
    ]
    env = {entry["name"]: entry for entry in [*injected, *private, *map(_declared, declared)]}
    return {
        "name": MAIN,
        "image": job.spec.image,
        "command": [*SUPERVISOR, setup.to_json()],
        "args": [_escape(word) for word in job.spec.command],
        "env": list(env.values()),
        **_hardware(shape),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "spmdjob", "mountPath": _FOLDER},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
    }


def _injected_env(job: SPMDJob, host: HostId, attempt: int) -> list[Json]:
    shape, dns = job.spec.shape, Dns.of(job)
    coordinator = variables.coordinator(dns, shape.first_host_of_world(host), attempt)
    literal = (
        job_variables(job, shape, host)
        # The supervisor sets these again for each later attempt.
        | attempt_variables(attempt, coordinator)
        | variables.hardware_variables(dns.name, shape, host)
    )
    source = _host_list_name(job, host.slice)
    return [
        *(_literal(name, value) for name, value in literal.items()),
        *(
            _reference(name, configMapKeyRef={"name": source, "key": name})
            for name in shape.host_lists
        ),
    ]


def _literal(name: str, value: str) -> Json:
    return {"name": name, "value": _escape(value)}


def _reference(name: str, **source: Json) -> Json:
    return {"name": name, "valueFrom": source}


def _declared(entry: EnvVar) -> Json:
    if entry.value_from is not None:
        return {"name": entry.name, "valueFrom": entry.value_from}
    return _literal(entry.name, entry.value or "")


def _escape(text: str) -> str:
    """Make the kubelet pass text on as it is. The supervisor expands it, for each attempt."""
    return text.replace("$", "$$")


def _hardware(shape: Shape) -> Json:
    ports = {"supervisor": wire.PORT}
    devices = {names.GPU: str(shape.devices_per_host)} if shape.gpu else {}
    if shape.tpu is not None:
        # GKE collects the TPU's metrics only from a declared port.
        ports |= {"tpu": TPU_PORT, "tpu-metrics": variables.TPU_METRICS_PORT}
        ports |= {"megascale": variables.MEGASCALE_PORT} if shape.mesh_slices > 1 else {}
        devices = {names.TPU: str(shape.tpu.chips_per_host)}
    resources = {"resources": {"requests": devices, "limits": devices}} if devices else {}
    return {"ports": [{"name": n, "containerPort": port} for n, port in ports.items()]} | resources


def _install_container(site: Site) -> Json:
    return {
        "name": INSTALLER,
        "image": site.image,
        "imagePullPolicy": site.pull_policy,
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


def code_part(job: SPMDJob, name: str, content: bytes) -> Json:
    """A Secret, since code often holds one, and whoever may view a namespace reads ConfigMaps."""
    manifest = owned_object(job, "Secret", name)
    # Holding up a job's deletion would take a right that its submitter need not have.
    del manifest["metadata"]["ownerReferences"][0]["blockOwnerDeletion"]
    return manifest | {"immutable": True, "data": {"part": base64.b64encode(content).decode()}}


def _code_layer(job: SPMDJob) -> Json:
    if job.spec.code is None:
        return {}
    parts = [
        {"secret": {"name": name, "items": [{"key": "part", "path": f"{index:02}"}]}}
        for index, name in enumerate(job.spec.code.secrets)
    ]
    unpacked = {"name": "spmdjob-code", "mountPath": _CODE_FOLDER}
    packed = {"name": "spmdjob-code-parts", "mountPath": _PARTS_FOLDER}
    installer = {"args": [_PARTS_FOLDER, _CODE_FOLDER], "volumeMounts": [unpacked, packed]}
    spec = {
        "initContainers": [{"name": INSTALLER, **installer}],
        "containers": [{"name": MAIN, "workingDir": _CODE_FOLDER, "volumeMounts": [unpacked]}],
        "volumes": [
            {"name": unpacked["name"], "emptyDir": {}},
            {"name": packed["name"], "projected": {"sources": parts}},
        ],
    }
    return {"spec": spec}


def owned_object(job: SPMDJob, kind: str, name: str) -> Json:
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.name, "uid": job.uid}
    metadata = {
        "name": name,
        **({"namespace": job.metadata.namespace} if job.metadata.namespace else {}),
        "labels": {names.JOB_LABEL: job.name, names.JOB_UID_LABEL: job.uid},
        "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
    }
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata}


# These names hold part of the UID, so that one that exists is this job's and need not be read.
def _secret_name(job: SPMDJob) -> str:
    return f"{job.name}-{job.uid[:8]}"


def _host_list_name(job: SPMDJob, slice_id: int) -> str:
    return f"{job.name}-{job.uid[:8]}-slice-{slice_id}"
