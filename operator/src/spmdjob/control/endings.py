"""How a supervisor has ended, for the backends whose supervisors are plain processes."""

from spmdjob.api.status import FailureKind
from spmdjob.decide.failures import reasons
from spmdjob.decide.world import Evidence

ENDED = Evidence(reasons.TERMINATED, "its supervisor was ended")


def died(returned: int) -> Evidence:
    """By its exit code, or minus the signal."""
    how = f"was killed by signal {-returned}" if returned < 0 else f"exited with code {returned}"
    return Evidence(reasons.INSTANCE_EXITED, f"its supervisor {how}", kind=FailureKind.WORKLOAD)
