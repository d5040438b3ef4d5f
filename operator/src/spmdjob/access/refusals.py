"""What is refused in the same words on a cluster and over ssh. No I/O."""

import re

from spmdjob.api.job import NAME_PATTERN, SPMDJob
from spmdjob.api.status import Phase
from spmdjob.errors import Invalid, NotFound


def check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise NotFound(f"{name!r} cannot be a job's name; `spmdjob list` shows them")


def refuse_stored_code(job: SPMDJob) -> None:
    if job.spec.code:
        raise Invalid("spec.code goes with the job that it was sent for; send it again: --code DIR")


def refuse_to_resume_if_ended(job: SPMDJob) -> None:
    if job.has_ended:
        raise Invalid(f"{job.name} has ended; to run it again: spmdjob run FILE --replace")


def verb_to_go_on(phase: Phase) -> str:
    """For someone who has submitted a job whose name is taken by one in this phase."""
    return "resume" if phase is Phase.SUSPENDED else "logs" if phase.final else "wait"
