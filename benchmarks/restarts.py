"""From a crash or an exception to the next step, in cold starts of the same script."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import mean

from benchmarks._cluster import own_namespace
from benchmarks._faults import jobset, local
from benchmarks._faults.cluster import IndexedJob, SPMDJob
from benchmarks._faults.contender import CRASH, EXCEPTION, Contender, Recovery
from benchmarks._faults.program import MODEL_JAX, MODEL_TORCH, PLAIN_JAX, TITLES, Program
from benchmarks._table import head, ratio, row, seconds
from tests.testcluster import machine

_LOCAL = {"plain": PLAIN_JAX, "jax": MODEL_JAX, "torch": MODEL_TORCH}
MEASURES = (*_LOCAL, "cluster")
RUNS = 4
_STAGES = ("To the first line", "Imports", "Rendezvous", "Restore", "First step")
_COLUMNS = ("Run by", "Fault", *_STAGES, "In all", "Cold start", "Ratio")


def main(*names: str) -> None:
    names = names or MEASURES
    if scripts := [script for name, script in _LOCAL.items() if name in names]:
        _locally(scripts)
    if "cluster" in names:
        _on_the_cluster()


def _locally(scripts: list[str]) -> None:
    head("Script", *_COLUMNS)
    for script in scripts:
        if obstacle := local.obstacle(script):
            print(f"{TITLES[script]} is left out: {obstacle}.")
            continue
        program = Program(script, hosts=1 if script == MODEL_TORCH else 2)
        _ours(local.LocalJob, program, TITLES[script])
    print()


def _on_the_cluster() -> None:
    if obstacle := machine.obstacle():
        print(f"Skipped: {obstacle}.")
        return
    program = Program(PLAIN_JAX)
    with own_namespace() as namespace:
        head(*_COLUMNS)
        cold = _ours(partial(SPMDJob, namespace), program)
        with IndexedJob(namespace, program) as job:
            _row(["Indexed Job, recreated", CRASH], _suffer(job, CRASH), cold)
        if obstacle := jobset.obstacle(namespace.cluster):
            print(f"\nJobSet is left out: {obstacle}.")
            return
        runs = []
        # A new one each time, since the kubelet delays all but a container's first restart.
        for _ in range(RUNS):
            with jobset.JobSet(namespace, program) as job:
                runs += _suffer(job, CRASH, 1)
        _row(["JobSet, in place", CRASH], runs, cold)


def _ours(run: Callable[[Program], Contender], program: Program, *title: str) -> float:
    """Returns the cold start."""
    with run(replace(program, keeps_programs=False)) as job:
        runs = _suffer(job, CRASH)
    cold = mean(recovery.start.seconds for recovery in runs)
    _row([*title, "spmdjob, standby and kept programs off", CRASH], runs, cold)
    with run(replace(program, standby=True)) as job:
        for fault in (CRASH, EXCEPTION):
            _row([*title, "spmdjob", fault], _suffer(job, fault), cold)
    if program.script == PLAIN_JAX:
        with run(replace(program, standby=True, behind_a_shell=True)) as job:
            _row([*title, "spmdjob, behind `sh -c`", CRASH], _suffer(job, CRASH), cold)
    return cold


def _suffer(job: Contender, fault: str, runs: int = RUNS) -> list[Recovery]:
    recoveries = []
    for _ in range(runs):
        job.settle()
        recoveries.append(job.suffer(fault))
    return recoveries


def _row(titles: list[str], runs: list[Recovery], cold: float) -> None:
    """Means, because the rivals' times fall in two clusters, between which a median jumps."""
    stages = [seconds(mean(stage)) for stage in zip(*map(_stages, runs), strict=True)]
    total = mean(run.seconds for run in runs)
    row(*titles, *stages, seconds(total), seconds(cold), ratio(total, cold))


def _stages(recovery: Recovery) -> list[float]:
    start = recovery.start
    moments = [start.first_line, start.imported, start.joined, start.restored, start.stepped]
    return [end - began for began, end in itertools.pairwise([recovery.fault.time, *moments])]
