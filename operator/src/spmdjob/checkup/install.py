"""Whether Kubernetes, the CRD and the operator suit this release."""

import re
from collections.abc import Iterator

from spmd.wording import name_some
from spmdjob.api.base import GROUP, KIND, Json
from spmdjob.api.crd import root_schema
from spmdjob.api.status import Status
from spmdjob.checkup.finding import Finding, Result

_OLDEST_KUBERNETES = (1, 30)
_FROM_A_CLONE = "Build and push this release's operator image, as docs/install.md shows. Then:\n"
_IMAGE = "--set image.repository=REGISTRY/spmdjob-operator,image.tag=TAG"
_CHART = "spmdjob charts/spmdjob --namespace spmdjob-system"
_INSTALL = f"{_FROM_A_CLONE}  helm install {_CHART} --create-namespace {_IMAGE}"
_UPGRADE = f"{_FROM_A_CLONE}  helm upgrade {_CHART} --reuse-values {_IMAGE}"


def kubernetes(server: str, version: str) -> Finding:
    """`version` is as the server gives it, such as v1.34.1-gke.100."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLDEST_KUBERNETES:
        return Finding("cluster", Result.OK, f"Kubernetes {version} at {server}")
    oldest = ".".join(map(str, _OLDEST_KUBERNETES))
    message = f"{server} runs Kubernetes {version}, and the CRD's rules need {oldest}"
    return Finding("cluster", Result.GAP, message, f"Upgrade the cluster to {oldest} or later.")


def crd(openapi: Json | None) -> Finding:
    """From the API group's OpenAPI document, which any account may read."""
    if openapi is None:
        return Finding("crd", Result.GAP, f"the cluster does not know {KIND}s", _INSTALL)
    schemas = openapi["components"]["schemas"]
    theirs: Json = next((s for name, s in schemas.items() if name.endswith(f".{KIND}")), {})
    ours = {name: root_schema()["properties"][name] for name in ("spec", "status")}
    if lacking := list(_lacking({"properties": ours}, theirs)):
        message = f"the CRD is older than this command: it lacks {name_some(lacking)}"
        return Finding("crd", Result.GAP, message, _UPGRADE)
    return Finding("crd", Result.OK, f"spmdjobs.{GROUP} has every field of this release")


def _lacking(ours: Json, theirs: Json, path: str = "") -> Iterator[str]:
    known = theirs.get("items", theirs).get("properties", {})
    for name, inner in ours.get("items", ours).get("properties", {}).items():
        if name in known:
            yield from _lacking(inner, known[name], f"{path}{name}.")
        else:
            yield path + name


def operator(status: Status | None, namespace: str, own_version: str, waited: float) -> Finding:
    """From the status of a new job, which is None if nothing has written one."""
    if status is None:
        message = f"no operator took up a job in the namespace {namespace} within {waited:.0f} s"
        fix = (
            f"If the chart's value `namespaces` is set, add {namespace} to it. "
            "Otherwise see whether the operator runs, and what its log says:\n"
            "  kubectl get pods --all-namespaces --selector app.kubernetes.io/name=spmdjob"
        )
        return Finding("operator", Result.GAP, message, fix)
    if status.operator is None:
        message = "an operator runs, but it or its CRD is too old to state a version"
        return Finding("operator", Result.GAP, message, _UPGRADE)
    message = f"version {status.operator.version} runs, from {status.operator.image}"
    if status.operator.version == own_version:
        return Finding("operator", Result.OK, message)
    fix = f"Upgrade whichever is older. For the operator: {_UPGRADE}"
    return Finding("operator", Result.NOTE, f"{message}, and this command is {own_version}", fix)
