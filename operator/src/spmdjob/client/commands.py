"""Runs a command in hosts' pods, as `kubectl exec` does and with the same rights."""

import asyncio
import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from spmd_supervisor.__main__ import PRINT_STACKS
from spmd_supervisor.command.stacks import NOTHING_RUNS
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.api.status import Status
from spmdjob.api.template import MAIN
from spmdjob.api_server import ApiError, core_path
from spmdjob.client.connection import Connection, Refused
from spmdjob.client.hosts import read_pods
from spmdjob.decide.failures.stacks import NO_ANSWER, Group, Sight, group_hosts
from spmdjob.errors import Invalid
from spmdjob.pods import manifests

TIMED_OUT = "timed out"
_MAX_OUTPUT = 1024 * 1024
_STDOUT, _STDERR, _OUTCOME = b"\1", b"\2", b"\3"
_STACKS_SECONDS = 30


@dataclass(frozen=True)
class CommandResult:
    exit_code: int | None
    """None if the command could not be run, or did not end."""
    stdout: str = ""
    stderr: str = ""
    problem: str = ""
    """Why there is no exit code, or that the output was cut at 1 MiB."""


async def run_on_hosts(
    connection: Connection,
    job: SPMDJob,
    hosts: Sequence[HostId],
    command: Sequence[str],
    parallel: int,
    timeout: float | None,
) -> dict[HostId, CommandResult]:
    pods = await read_pods(connection, job, hosts)
    if not any(pod.running for pod in pods.values()):
        status = job.status or Status()
        raise Invalid(f"{job.name} has no such pod running. It is {status.phase}: {status.message}")
    seats = asyncio.Semaphore(parallel)

    async def run(host: HostId) -> CommandResult:
        if host not in pods or not pods[host].running:
            return CommandResult(None, problem="its pod is not running")
        async with seats:
            return await _run(connection, job, host, command, timeout)

    tasks = [asyncio.create_task(run(host)) for host in hosts]
    try:
        return dict(zip(hosts, await asyncio.gather(*tasks), strict=True))
    finally:
        for task in tasks:
            task.cancel()


async def read_stacks(
    connection: Connection, job: SPMDJob, hosts: Sequence[HostId], parallel: int
) -> list[Group]:
    command = [*manifests.SUPERVISOR, PRINT_STACKS]
    results = await run_on_hosts(connection, job, hosts, command, parallel, _STACKS_SECONDS)

    def sight(result: CommandResult) -> Sight:
        if result.exit_code == NOTHING_RUNS:
            return Sight(absence="is not running the command")
        if result.exit_code != 0:
            why = result.problem or result.stderr.strip().rpartition("\n")[2]
            return Sight(absence=f"{NO_ANSWER} ({why})")
        return Sight(result.stdout)

    return group_hosts({host: sight(result) for host, result in results.items()})


async def _run(
    connection: Connection,
    job: SPMDJob,
    host: HostId,
    command: Sequence[str],
    timeout: float | None,
) -> CommandResult:
    """Never twice: the command may not be safe to repeat."""
    path = core_path(job.metadata.namespace or "", "pods", host.name(job.name)) + "/exec"
    query = [("container", MAIN), ("stdout", "true"), ("stderr", "true")]
    query += [("command", word) for word in command]
    streams = {stream: bytearray() for stream in (_STDOUT, _STDERR, _OUTCOME)}
    code, problem = None, ""
    try:
        async with (
            asyncio.timeout(timeout),
            contextlib.aclosing(connection.api.frames(path, query)) as frames,
        ):
            async for frame in frames:
                kept = streams.setdefault(frame[:1], bytearray())
                kept += frame[1 : 2 + _MAX_OUTPUT - len(kept)]
        code, problem = _read_outcome(bytes(streams[_OUTCOME]))
    except TimeoutError:
        problem = TIMED_OUT
    except ApiError as error:
        if error.status in (401, 403):
            raise Refused(
                f"you may not run commands in the pods of the namespace {job.metadata.namespace}; "
                "that takes `get` and `create` on pods/exec"
            ) from None
        problem = str(error)
    if not problem and max(map(len, streams.values())) > _MAX_OUTPUT:
        problem = "the output was cut at 1 MiB"
    out, err = (streams[s][:_MAX_OUTPUT].decode(errors="replace") for s in (_STDOUT, _STDERR))
    return CommandResult(code, out, err, problem)


def _read_outcome(said: bytes) -> tuple[int | None, str]:
    try:
        outcome = json.loads(said)
    except ValueError:
        return None, "the connection was lost"
    if outcome.get("status") == "Success":
        return 0, ""
    for cause in outcome.get("details", {}).get("causes", []):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"]), ""
    # The runtime's reason comes last. What is before it differs from host to host.
    message = str(outcome.get("message"))
    if "executable file not found" in message or "no such file" in message:
        return 127, message.rpartition(" exec: ")[2].removesuffix(": unknown")
    return None, message
