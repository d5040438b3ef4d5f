"""Runs a command in hosts' pods, as `kubectl exec` does and with the same rights."""

import asyncio
import contextlib
import json
from collections.abc import Sequence

from spmd_supervisor.protocol.setup import PRINT_STACKS
from spmdjob.access.results import (
    MAX_OUTPUT,
    STACKS_SECONDS,
    TIMED_OUT,
    CommandResult,
    as_result,
    stack_groups,
)
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.api.status import Status
from spmdjob.api.template import MAIN
from spmdjob.api_server import ApiError, core_path
from spmdjob.client.connection import Connection, Refused
from spmdjob.client.hosts import read_pods
from spmdjob.decide.failures.stacks import Group
from spmdjob.errors import Invalid
from spmdjob.pods import manifests

_STDOUT, _STDERR, _OUTCOME = b"\1", b"\2", b"\3"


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
    results = await run_on_hosts(connection, job, hosts, command, parallel, STACKS_SECONDS)
    return stack_groups(results)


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
                kept += frame[1 : 2 + MAX_OUTPUT - len(kept)]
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
    return as_result(code, bytes(streams[_STDOUT]), bytes(streams[_STDERR]), problem)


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
