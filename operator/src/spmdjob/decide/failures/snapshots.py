"""When to leave the snapshots, because they may hold the very state that makes the job fail.

Going back to the stored checkpoint can cost hours, so one failure soon after a restart is not
enough, unless it is at the same step as the last or the next attempt is the job's last.
"""

from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Failure, FailureKind, Origin, Status
from spmdjob.decide import attempts
from spmdjob.decide.edits import with_recovery
from spmdjob.decide.failures import reasons

# A bad state can be snapshotted again before it fails, and so creep on by a step or two each time.
_STEPS_OF_PROGRESS = 5
_SUSPICIOUS_ATTEMPTS = 2


def judge(job: SPMDJob, status: Status, failure: Failure, *, ran_long: bool) -> Status:
    """The status is that of the attempt that failed, with its charge."""
    row, recovery = attempts.current(status), status.recovery
    if row is None or row.resumed_from is None:
        return status
    reached = attempts.step_reached(status) or 0
    gained = None if recovery.step_reached is None else reached - recovery.step_reached
    # A job that reports no steps shows how far it got only by where its next attempt resumes.
    unseen = recovery.highest_step is None and ran_long
    progressed = gained is None or gained >= _STEPS_OF_PROGRESS or unseen
    if progressed or row.resumed_from not in (Origin.SNAPSHOT, Origin.PEER_SNAPSHOT):
        return with_recovery(status, suspicious_attempts=0)
    if failure.kind is FailureKind.INFRASTRUCTURE or failure.reason == reasons.PEER_LOST:
        return status
    suspicious = recovery.suspicious_attempts + 1
    last_chance = recovery.restarts_in_a_row >= job.spec.restart.max_restarts
    if gained == 0 or suspicious >= _SUSPICIOUS_ATTEMPTS or last_chance:
        status = with_recovery(status, distrusted_after=status.attempt)
    return with_recovery(status, suspicious_attempts=suspicious)


def carried_over(status: Status) -> Status:
    """Distrust lasts until an attempt has acted on it, which one that never restored has not."""
    row = attempts.current(status)
    if row and row.resumed_from and status.recovery.distrusted_after != status.attempt:
        return with_recovery(status, distrusted_after=None)
    return status


def acquit(status: Status, attempt: int) -> Status:
    """The attempt's failure has turned out to be the platform's doing."""
    if status.recovery.distrusted_after == attempt:
        status = with_recovery(status, distrusted_after=None)
    suspicious = max(0, status.recovery.suspicious_attempts - 1)
    return with_recovery(status, suspicious_attempts=suspicious)
