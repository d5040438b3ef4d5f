"""The labels, annotations and other names that tie a job to its objects and to GKE's."""

import hashlib
import json

from spmdjob.api.base import GROUP
from spmdjob.api.job import SPMDJob
from spmdjob.api.spec import SUSPENDED_FIELDS

JOB_LABEL = f"{GROUP}/job"
JOB_UID_LABEL = f"{GROUP}/job-uid"
SLICE_LABEL = f"{GROUP}/slice"
HOST_LABEL = f"{GROUP}/host"
# Unique to a multi-host slice across the cluster, and equal for slices of one priority class.
SLICE_KEY_LABEL = f"{GROUP}/slice-key"
PRIORITY_LABEL = f"{GROUP}/priority"

FIRST_ATTEMPT_ANNOTATION = f"{GROUP}/first-attempt"
ROUND_ANNOTATION = f"{GROUP}/round"
REVISION_ANNOTATION = f"{GROUP}/revision"
POOL_ANNOTATION = POOL_GATE = f"{GROUP}/pool"

GKE = "cloud.google.com"
MAINTENANCE_TAINT = f"{GKE}/impending-node-termination"
TPU, GPU = "google.com/tpu", "nvidia.com/gpu"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def job_uid(job: SPMDJob) -> str:
    return job.metadata.uid or "00000000-0000-0000-0000-000000000000"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def revision(job: SPMDJob) -> str:
    """Of what may change under a job's pods. Defaults are left out, so that a release which adds a
    field does not change it, and so does not replace the pods of running jobs."""
    stated = job.spec.model_dump(mode="json", exclude_defaults=True)
    return digest({name: stated[name] for name in SUSPENDED_FIELDS if name in stated})
