"""Which failures count against `restart.maxRestarts`."""

from spmd_supervisor.protocol import wire
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Failure, FailureKind, Status
from spmdjob.decide.edits import with_recovery
from spmdjob.decide.failures import cause, reasons, snapshots

# How late word of a preemption may be: about any host, and about one that is already suspect.
_REFUND_SECONDS, _REFUND_SECONDS_FOR_A_SUSPECT = 15, 90
# The failures that losing a host can bring about. An exception of the script's own is not one.
_REFUNDABLE = (reasons.PEER_LOST, wire.SIGNAL, wire.EXIT_CODE, reasons.INSTANCE_EXITED)
_FREE_IN_A_ROW = 4


def attribute(status: Status, failure: Failure) -> Failure:
    """What may be the workload's doing, such as a SIGTERM that nothing explains, is taken to be so
    when it ends attempt after fruitless attempt."""
    unexplained = failure.suspect or failure.reason in (reasons.TERMINATED, wire.INTERRUPTED)
    earlier = {(f.reason, f.suspect) for f in status.failures[-_FREE_IN_A_ROW:]}
    fruitless = status.recovery.fruitless_attempts >= _FREE_IN_A_ROW
    if unexplained and fruitless and earlier == {(failure.reason, failure.suspect)}:
        return failure.model_copy(update={"kind": FailureKind.WORKLOAD})
    return failure


def is_out_of_restarts(job: SPMDJob, status: Status, failure: Failure) -> bool:
    charged = failure.kind is not FailureKind.INFRASTRUCTURE
    return charged and status.recovery.restarts_in_a_row >= job.spec.restart.max_restarts


def refund(status: Status, notice: Failure) -> Status:
    """Word of a preemption may come after the failure that it caused has been charged."""
    if not status.failures or status.recovery.advanced:
        return status
    *earlier, last = status.failures
    same_host = cause.blamed(last) == cause.blamed(notice)
    suspect = same_host or last.reason == reasons.PEER_LOST
    if notice.time - last.time > (_REFUND_SECONDS_FOR_A_SUSPECT if suspect else _REFUND_SECONDS):
        return status
    corrected = notice.model_copy(update={"attempt": last.attempt, "step": last.step})
    explained = status.model_copy(update={"failures": [*earlier, corrected]})
    if last.kind is FailureKind.WORKLOAD and last.reason in _REFUNDABLE:
        return snapshots.acquit(charge(explained, -1), last.attempt)
    return explained if same_host and last.reason == reasons.UNRESPONSIVE else status


def charge(status: Status, amount: int) -> Status:
    status = status.model_copy(update={"restarts": status.restarts + amount})
    return with_recovery(status, restarts_in_a_row=status.recovery.restarts_in_a_row + amount)
