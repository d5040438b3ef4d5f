"""`spmdjob run --local`."""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from spmdjob.api.status import Status
from spmdjob.cli import console
from spmdjob.cli.local_output import LocalOutput
from spmdjob.cli.verbs.reporting import Report
from spmdjob.cli.views import narration
from spmdjob.errors import Invalid
from spmdjob.local.backend import LocalBackend
from spmdjob.local.host import memory_bytes
from spmdjob.local.plan import local_shape, most_hosts
from spmdjob.local.signals import run_until_stopped
from spmdjob.manifest.loading import load_job


@dataclass(frozen=True)
class Resize:
    hosts: int | None
    slices: int | None
    one_process: bool


def run_local(
    file: str,
    overrides: dict[str, str],
    code: Path | None,
    resize: Resize,
    timeout: float | None,
    report: Report,
    *,
    logs: bool,
    outages: Path | None,
) -> int:
    job = load_job(file, overrides, remark=console.remark)
    if job.spec.suspend:
        raise Invalid("spec.suspend is true, so nothing would run; remove it")
    if code is not None and not code.is_dir():
        raise Invalid(f"cannot run in {code}: it is not a folder")
    if outages is not None and not outages.is_dir():
        raise Invalid(f"--outages needs a folder, and {outages} is none; make it first")
    shape = local_shape(job.spec.shape, limit=most_hosts(memory_bytes()), **vars(resize))
    output = LocalOutput(job.name, shape, keep_stdout_clear=report.as_json, shown=logs)
    backend = LocalBackend(
        job,
        shape,
        output.read,
        lambda event: output.say(narration.local_event_lines(backend.job, event)),
        outages and outages.absolute(),
    )

    output.say(narration.local_opening(job, shape))
    started = time.monotonic()
    with contextlib.chdir(code or os.curdir):
        timed_out = asyncio.run(run_until_stopped(backend, timeout))
    job = backend.job
    status, seconds = job.status or Status(), time.monotonic() - started
    output.finish()
    if status.phase.final:
        return report.give(job, narration.ending(status, seconds))
    return report.give(job, narration.cut_short(seconds, timed_out=timed_out))
