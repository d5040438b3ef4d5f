"""Finds the references in `command` and `env` that will not be given a value.

Kubernetes leaves such a reference as it is, or makes it empty, and a script may not mind. So these
are remarked on, and not refused.
"""

import difflib
import re
from collections.abc import Iterator

from spmd_supervisor.protocol.setup import attempt_variables
from spmdjob.api import inherited
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import FIRST_HOST
from spmdjob.api.template import declared_env
from spmdjob.api.variables import job_variables

# $$ is matched too, so that what it escapes is passed over.
_OURS = re.compile(r"\$\$|\$\((SPMD_\w*)\)")


def doubts(job: SPMDJob) -> Iterator[str]:
    declared = declared_env(job.spec)
    for entry in declared:
        if key := inherited.absent_key(entry, (job.spec.template or {}).get("metadata") or {}):
            yield (
                f"{entry.name} will be empty, since a job's pods have no {key}; give it a value, "
                "or for the first host's name use $(SPMD_COORDINATOR_HOST)"
            )
    known = [*job_variables(job, job.spec.shape, FIRST_HOST), *attempt_variables(0, "")]
    words = [*job.spec.command, *(entry.value or "" for entry in declared)]
    for name in dict.fromkeys(name for word in words for name in _OURS.findall(word)):
        if name and name not in known:
            yield f"$({name}) will be left as it is, since the job has no such variable; " + (
                "set checkpointDir"
                if name == "SPMD_CHECKPOINT_DIR"
                else f"did you mean {difflib.get_close_matches(name, known, 1, cutoff=0)[0]}?"
            )
