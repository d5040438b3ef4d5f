"""What comes of running a command on hosts. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass

from spmd_supervisor.command.stacks import NOTHING_RUNS
from spmdjob.api.shape import HostId
from spmdjob.decide.failures.stacks import NO_ANSWER, Group, Sight, group_hosts

TIMED_OUT = "timed out"
MAX_OUTPUT = 1024 * 1024
STACKS_SECONDS = 30


@dataclass(frozen=True)
class CommandResult:
    exit_code: int | None
    """None if the command could not be run, or did not end."""
    stdout: str = ""
    stderr: str = ""
    problem: str = ""
    """Why there is no exit code, or that the output was cut at 1 MiB."""


def as_result(code: int | None, out: bytes, err: bytes, problem: str) -> CommandResult:
    """A stream that was longer than the limit comes with at least a byte more."""
    if not problem and max(len(out), len(err)) > MAX_OUTPUT:
        problem = "the output was cut at 1 MiB"
    stdout, stderr = (stream[:MAX_OUTPUT].decode(errors="replace") for stream in (out, err))
    return CommandResult(code, stdout, stderr, problem)


def stack_groups(results: Mapping[HostId, CommandResult]) -> list[Group]:
    def sight(result: CommandResult) -> Sight:
        if result.exit_code == NOTHING_RUNS:
            return Sight(absence="is not running the command")
        if result.exit_code != 0:
            why = result.problem or result.stderr.strip().rpartition("\n")[2]
            return Sight(absence=f"{NO_ANSWER} ({why})")
        return Sight(result.stdout)

    return group_hosts({host: sight(result) for host, result in results.items()})
