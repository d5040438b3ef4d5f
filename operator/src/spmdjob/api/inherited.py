"""Variables that read the labels and annotations which other controllers put on their pods.

Our pods have none of those, and Kubernetes gives a variable that names one an empty value. So a
`fieldRef` that was copied from a JobSet, an Indexed Job or a JAXJob is given our own equivalent.
"""

import re

from spmdjob.api.base import Json
from spmdjob.api.spec import EnvVar

_JOBSET, _BATCH, _KUBEFLOW = "jobset.sigs.k8s.io", "batch.kubernetes.io", "training.kubeflow.org"
# An SPMDJob is like a JobSet of one replicated job, whose Jobs are the slices.
_EQUIVALENTS = {
    f"{_JOBSET}/jobset-name": "SPMD_JOB",
    f"{_JOBSET}/job-index": "SPMD_SLICE_ID",
    f"{_JOBSET}/job-global-index": "SPMD_SLICE_ID",
    f"{_JOBSET}/job-group-index": "SPMD_SLICE_ID",
    f"{_JOBSET}/replicatedjob-replicas": "SPMD_NUM_SLICES",
    f"{_JOBSET}/global-replicas": "SPMD_NUM_SLICES",
    f"{_JOBSET}/group-replicas": "SPMD_NUM_SLICES",
    f"{_JOBSET}/coordinator": "SPMD_COORDINATOR_HOST",
    f"{_JOBSET}/restart-attempt": "SPMD_ATTEMPT",
    f"{_BATCH}/job-completion-index": "SPMD_HOST_ID",
    f"{_KUBEFLOW}/job-name": "SPMD_JOB",
    f"{_KUBEFLOW}/replica-index": "SPMD_PROCESS_ID",
}
_FIELD_PATH = re.compile(r"metadata\.(labels|annotations)\['([^']*)'\]")


def absent_key(entry: EnvVar, metadata: Json) -> str:
    """The other controller's key that `entry` reads, unless the template's `metadata` sets it."""
    reference = (entry.value_from or {}).get("fieldRef")
    path = reference.get("fieldPath") if isinstance(reference, dict) else None
    if not (found := _FIELD_PATH.fullmatch(str(path))):
        return ""
    kind, key = found.groups()
    is_own = isinstance(metadata.get(kind), dict) and key in metadata[kind]
    return key if key.partition("/")[0] in (_JOBSET, _BATCH, _KUBEFLOW) and not is_own else ""


def translated(entry: EnvVar, metadata: Json) -> EnvVar:
    ours = _EQUIVALENTS.get(absent_key(entry, metadata))
    return EnvVar(name=entry.name, value=f"$({ours})") if ours else entry
