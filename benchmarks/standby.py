"""A standby's memory and CPU time, and what it does to the steps of a loop that only computes."""

import contextlib
import os
import time
from dataclasses import replace

from benchmarks._faults import local, processes
from benchmarks._faults.notes import Step
from benchmarks._faults.program import MODEL_JAX, MODEL_TORCH, PLAIN_JAX, TITLES, Program
from benchmarks._table import head, ratio, row, seconds

_BUSY = {"STEP_WAIT": "0", "STEP_WORK": "2000000"}
_WINDOW_SECONDS, _PATIENCE_SECONDS = 5, 15


def main() -> None:
    head("Script", "Resident", "Private", "CPU time", "The script's resident", "Ratio of resident")
    for script in (PLAIN_JAX, MODEL_JAX, MODEL_TORCH):
        if obstacle := local.obstacle(script):
            print(f"{TITLES[script]} is left out: {obstacle}.")
        else:
            _footprint(script)
    if local.obstacle(PLAIN_JAX):
        return
    print()
    steps = ("Step, standby off", "While it loads", "Ratio", "Once it is ready", "Ratio")
    head("Busy cores", "Time to load", *steps)
    cores = len(os.sched_getaffinity(0))
    for hosts in sorted({1, min(cores, 4)}):
        row(f"{hosts} of {cores}", *_slowdown(Program(PLAIN_JAX, hosts, variables=_BUSY)))


def _footprint(script: str) -> None:
    with local.LocalJob(Program(script, hosts=1, standby=True)) as job:
        job.settle()
        standby, running = map(processes.footprint, (job.standbys()[0], job.first.pid))
    row(
        TITLES[script],
        f"{standby.resident_mb:.0f} MB",
        f"{standby.private_mb:.0f} MB",
        seconds(standby.cpu_seconds),
        f"{running.resident_mb:.0f} MB",
        ratio(standby.resident_mb, running.resident_mb),
    )


def _slowdown(program: Program) -> list[str]:
    with local.LocalJob(program) as job:
        job.settle()
        baseline = _next_steps(job)

    def cells(step: float) -> list[str]:
        return [f"{1000 * step:.1f} ms", ratio(step, baseline)]

    with local.LocalJob(replace(program, standby=True)) as job:
        job.until(lambda: processes.named(job.marker, processes.LOADING))
        began = time.time()
        # With no core to spare, it may rightly never finish.
        with contextlib.suppress(AssertionError):
            job.until(job.standbys, _PATIENCE_SECONDS)
        taken, loading = time.time() - began, _step_seconds(job.notes.steps(), began)
        if not job.standbys():
            return [f"Over {_PATIENCE_SECONDS} s", cells(baseline)[0], *cells(loading), "", ""]
        return [f"{taken:.1f} s", cells(baseline)[0], *cells(loading), *cells(_next_steps(job))]


def _next_steps(job: local.LocalJob) -> float:
    began = time.time()
    time.sleep(_WINDOW_SECONDS)
    return _step_seconds(job.notes.steps(), began)


def _step_seconds(steps: list[Step], since: float) -> float:
    times = [step.time for step in steps if step.time >= since]
    return (times[-1] - times[0]) / (len(times) - 1)
