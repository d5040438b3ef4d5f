"""New steps a second with a crash every minute, against the same script's unbroken rate.

The contenders run side by side and fail in turn. Their steps mostly wait, as a host's do.
"""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import mean
from typing import NamedTuple

from benchmarks._cluster import own_namespace
from benchmarks._faults import jobset
from benchmarks._faults.cluster import IndexedJob, SPMDJob
from benchmarks._faults.contender import CRASH, Contender, Recovery
from benchmarks._faults.notes import Step
from benchmarks._faults.program import MODEL_JAX, Program
from benchmarks._table import head, ratio, row, seconds
from tests.testcluster import machine

FAULTS, PERIOD = 3, 60
STEP_SECONDS, CHECKPOINT_EVERY = 0.5, 20
_BASELINE = "Indexed Job, recreated"


class Result(NamedTuple):
    recoveries: list[Recovery]
    # Where the next fault would have come, so that only whole periods are counted.
    end: Step
    steps: list[Step]

    @property
    def seconds(self) -> float:
        return self.end.time - self.recoveries[0].fault.time

    @property
    def rate(self) -> float:
        return (self.end.step - self.recoveries[0].fault.step) / self.seconds


def main() -> None:
    if obstacle := machine.obstacle():
        print(f"Skipped: {obstacle}.")
        return
    variables = {"STEP_WAIT": str(STEP_SECONDS), "CHECKPOINT_EVERY": str(CHECKPOINT_EVERY)}
    program = Program(MODEL_JAX, variables=variables)
    ours = replace(program, standby=True, variables=variables | {"SNAPSHOTS": "1"})
    with own_namespace() as namespace:
        jobs: dict[str, Contender] = {
            "spmdjob": SPMDJob(namespace, ours),
            "spmdjob, standby and snapshots off": SPMDJob(namespace, program),
        }
        if obstacle := jobset.obstacle(namespace.cluster):
            print(f"JobSet is left out: {obstacle}.\n")
        else:
            jobs["JobSet, in place"] = jobset.JobSet(namespace, program)
        # Its turn comes last, and its steps until then give the unbroken rate.
        jobs[_BASELINE] = IndexedJob(namespace, program)
        began, results = _race(list(jobs.values()))
    first_fault, steps = results[-1].recoveries[0].fault, results[-1].steps
    unbroken = _rate([step for step in steps if began <= step.time <= first_fault.time])
    _report(dict(zip(jobs, results, strict=True)), unbroken)


def _race(jobs: list[Contender]) -> tuple[float, list[Result]]:
    with contextlib.ExitStack() as running, ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(lambda job: running.enter_context(job).settle(), jobs))
        began = time.time()
        turns = [began + index * PERIOD / len(jobs) for index in range(len(jobs))]
        return began, list(pool.map(_run, jobs, turns))


def _run(job: Contender, first: float) -> Result:
    recoveries = [job.suffer(CRASH, _midway(job, first + n * PERIOD)) for n in range(FAULTS)]
    last = _midway(job, first + FAULTS * PERIOD)
    end = job.until(lambda: next((step for step in job.notes.steps() if step.step == last), None))
    # A fault comes half-way through the next step.
    return Result(recoveries, Step(end.step, end.time + STEP_SECONDS / 2), job.notes.steps())


def _midway(job: Contender, moment: float) -> int:
    """The first new step from this moment that lies midway between two checkpoints.

    A fault there loses what a random one loses on average, so a few faults are enough.
    """
    time.sleep(max(0, moment - time.time()))
    # The request must be there before the step is.
    soon = max(step.step for step in job.notes.steps()) + 2
    return soon + (CHECKPOINT_EVERY // 2 - 1 - soon) % CHECKPOINT_EVERY


def _rate(steps: list[Step]) -> float:
    """Over whole intervals between checkpoints, so that each is charged its save."""
    count = (len(steps) - 1) // CHECKPOINT_EVERY * CHECKPOINT_EVERY
    return count / (steps[count].time - steps[0].time)


def _report(results: dict[str, Result], unbroken: float) -> None:
    columns = ("Time between faults", "Fault to next step", "Steps lost", "Goodput")
    head("Run by", *columns, "Ratio to the Indexed Job's")
    for name, result in results.items():
        row(
            name,
            f"{result.seconds / FAULTS:.0f} s",
            seconds(mean(recovery.seconds for recovery in result.recoveries)),
            f"{mean(recovery.steps_lost for recovery in result.recoveries):.1f}",
            f"{result.rate / unbroken:.1%}",
            ratio(result.rate, results[_BASELINE].rate),
        )
    print(f"\nUnbroken, the script made {unbroken:.2f} steps a second.")
