"""The command's exit codes."""

SUCCEEDED = 0
WORKLOAD_FAILED = 1
INVALID = 2
INFRASTRUCTURE = 3
NEVER_STARTED = 4
TIMED_OUT = 124
INTERRUPTED = 130


class Invalid(Exception):
    """The manifest or the command line is wrong. The message says what, where, and the fix."""
