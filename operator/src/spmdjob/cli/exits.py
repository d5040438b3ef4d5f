"""The command's exit codes. It imports nothing heavy, since `main` loads it."""

from spmdjob.errors import Invalid, SPMDJobError

SUCCEEDED = 0
WORKLOAD_FAILED = 1
INVALID = 2
INFRASTRUCTURE = 3
NEVER_STARTED = 4
TIMED_OUT = 124
INTERRUPTED = 130
# As a shell gives for SIGPIPE.
OUTPUT_LOST = 141


class Unwritable(Exception):
    """The output's reader has gone, or its disk is full."""


def for_error(error: SPMDJobError) -> int:
    return INVALID if isinstance(error, Invalid) else INFRASTRUCTURE
