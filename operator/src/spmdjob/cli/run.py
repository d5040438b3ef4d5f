"""`spmdjob run --local`."""

import asyncio
import json
import time

from spmdjob.api.status import Status
from spmdjob.cli import exits
from spmdjob.cli.manifest import load_job
from spmdjob.cli.terminal import Terminal
from spmdjob.cli.wording import event_lines, exit_code, opening, verdict
from spmdjob.local.host import memory_bytes
from spmdjob.local.plan import CannotRunLocally, local_shape, most_hosts
from spmdjob.local.runner import Runner


def run_local(
    file: str, *, hosts: int | None, slices: int | None, one_process: bool, as_json: bool
) -> int:
    job = load_job(file)
    if job.spec.suspend:
        raise exits.Invalid("spec.suspend is true, so nothing would run; remove it")
    try:
        limit = most_hosts(memory_bytes())
        shape = local_shape(
            job.spec.shape, hosts=hosts, slices=slices, limit=limit, one_process=one_process
        )
        terminal = Terminal(job.name, shape, keep_stdout_clear=as_json)
        runner = Runner(job, shape, terminal.read_output, lambda e: terminal.say(event_lines(e)))
    except CannotRunLocally as error:
        raise exits.Invalid(str(error)) from None

    terminal.say(opening(job, shape))
    started = time.monotonic()
    job = asyncio.run(runner.run())
    status = job.status or Status()
    terminal.finish(verdict(job.name, status, time.monotonic() - started))
    if as_json:
        print(json.dumps(job.to_json(), indent=2))
    return exit_code(status)
