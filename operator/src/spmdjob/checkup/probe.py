"""A job of one small pod, which shows that the operator runs and can reach a pod's supervisor.

It begins suspended and with no real image. The operator's first status names the operator's own
image, which every pod must pull anyway, and the probe then runs in that.
"""

from spmd_supervisor.protocol import wire
from spmdjob.api.base import API_VERSION, KIND, Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Phase, Status
from spmdjob.checkup.finding import Finding, Result, refused
from spmdjob.decide.edits import HOSTS_UNREACHABLE
from spmdjob.pods.manifests import PYTHON

# What decides whether a pod may pull the image, and whether the network lets the operator in.
_FROM_THE_TEMPLATE = ("serviceAccountName", "imagePullSecrets", "hostNetwork")
_MESHES = ("istio.io", "linkerd.io", "consul.hashicorp.com", "kuma.io")
# If the command is killed once the probe has been resumed, the probe still ends, and then goes.
_LINGER_SECONDS = 60
_FIXES = {
    HOSTS_UNREACHABLE: f"Open TCP port {wire.PORT} from the operator's pods to jobs' pods. For a "
    "NetworkPolicy, add this namespace to the chart's value networkPolicy.namespaces.",
    "ImagePull": "Let this namespace pull the operator's image: name a pull secret in the "
    "template's imagePullSecrets, or on the service account.",
    "OverQuota": "Have an administrator raise that quota, or wait for other jobs to end.",
}


def manifest(like: SPMDJob | None, seconds: float) -> Json:
    template = (like and like.spec.template) or {}
    theirs = template.get("spec") or {}
    theirs_metadata = template.get("metadata") or {}
    notes = (theirs_metadata.get("annotations") or {}).items()
    marks = {
        "labels": theirs_metadata.get("labels") or {},
        "annotations": {key: value for key, value in notes if key.split("/")[0].endswith(_MESHES)},
    }
    size = {"cpu": "100m", "memory": "128Mi"}
    main = {
        "name": "main",
        "resources": {"requests": size, "limits": size | {"cpu": "1"}},
        # So that a namespace with the restricted Pod Security level takes it.
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 65532,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    pod = {name: theirs[name] for name in _FROM_THE_TEMPLATE if name in theirs}
    spec = {
        "accelerator": "cpu",
        "image": "not-yet-known",
        "command": [PYTHON, "-c", "pass"],
        "suspend": True,
        "restart": {"maxRestarts": 0},
        "activeDeadlineSeconds": min(int(seconds), 3600) + _LINGER_SECONDS,
        "ttlSecondsAfterFinished": _LINGER_SECONDS,
        "template": {
            "metadata": marks,
            "spec": pod | {"containers": [main], "terminationGracePeriodSeconds": 1},
        },
    }
    metadata = {"generateName": "spmdjob-doctor-"}
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}


def verdict(status: Status, namespace: str) -> Finding | None:
    """None while it is worth waiting."""
    if status.phase is Phase.SUCCEEDED:
        return Finding("network", Result.OK, "the operator reached a test pod and ran a command")
    message = f"a test pod did not run: {status.message}"
    if status.reason == "Refused":
        return refused("network", message, namespace)
    if status.phase is Phase.FAILED or status.reason in _FIXES:
        fix = _FIXES.get(status.reason, "Mend what that names. A job's pods would meet it too.")
        return Finding("network", Result.GAP, message, fix)
    return None


def overdue(status: Status, seconds: float) -> Finding:
    message = f"a test pod did not run within {seconds:g} s: {status.message}"
    fix = "It needs one node that takes a pod with no tolerations. To wait longer: --timeout 10m"
    return Finding("network", Result.GAP, message, fix)
