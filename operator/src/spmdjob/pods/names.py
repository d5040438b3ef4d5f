"""The labels, annotations and other names that tie a job to its objects and to GKE's."""

from spmdjob.api.base import GROUP

JOB_LABEL = f"{GROUP}/job"
JOB_UID_LABEL = f"{GROUP}/job-uid"
SLICE_LABEL = f"{GROUP}/slice"
HOST_LABEL = f"{GROUP}/host"
# Unique to a multi-host slice across the cluster, and equal for slices of one priority class.
SLICE_KEY_LABEL = f"{GROUP}/slice-key"
PRIORITY_LABEL = f"{GROUP}/priority"

FIRST_ATTEMPT_ANNOTATION = f"{GROUP}/first-attempt"
WAVE_ANNOTATION = f"{GROUP}/round"
REVISION_ANNOTATION = f"{GROUP}/revision"
POOL_ANNOTATION = POOL_GATE = f"{GROUP}/pool"

GKE = "cloud.google.com"
MAINTENANCE_TAINT = f"{GKE}/impending-node-termination"
TPU, GPU = "google.com/tpu", "nvidia.com/gpu"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
