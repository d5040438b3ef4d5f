"""The restarts that wait out a grace period or JAX's exit barrier, against an Indexed Job."""

from concurrent.futures import ThreadPoolExecutor
from statistics import mean

from benchmarks._cluster import own_namespace
from benchmarks._faults.cluster import POD_DELETED, ClusterJob, IndexedJob, SPMDJob
from benchmarks._faults.contender import CRASH, EXCEPTION, Recovery
from benchmarks._faults.program import PLAIN_JAX, Program
from benchmarks._table import head, row, seconds
from tests.cluster.client import Namespace
from tests.testcluster import machine

_NAMES = {SPMDJob: "spmdjob", IndexedJob: "Indexed Job"}
# The fault, what runs the job, its grace period, and the number of runs.
_CASES = [
    (POD_DELETED, SPMDJob, 1, 7),
    (POD_DELETED, IndexedJob, 1, 7),
    (POD_DELETED, SPMDJob, 30, 1),
    (POD_DELETED, IndexedJob, 30, 1),
    (CRASH, IndexedJob, 30, 1),
]
# JAX idles at its exit barrier for 300 s. The rest runs meanwhile.
_IDLE = (EXCEPTION, IndexedJob, 1, 1)


def main() -> None:
    if obstacle := machine.obstacle():
        print(f"Skipped: {obstacle}.")
        return
    with own_namespace() as namespace, ThreadPoolExecutor(1) as pool:
        idle = pool.submit(_measure, namespace, *_IDLE)
        head("Fault", "Run by", "Grace period", "Runs", "To the first line", "To the first step")
        for case in _CASES:
            row(*_measure(namespace, *case))
        row(*idle.result())


def _measure(
    namespace: Namespace, fault: str, kind: type[ClusterJob], grace: int, count: int
) -> list[object]:
    runs: list[Recovery] = []
    with kind(namespace, Program(PLAIN_JAX), grace) as job:
        for _ in range(count):
            job.settle()
            runs.append(job.lose_a_pod() if fault == POD_DELETED else job.suffer(fault))
    to_line = mean(run.start.first_line - run.fault.time for run in runs)
    to_step = mean(run.seconds for run in runs)
    return [fault, _NAMES[kind], f"{grace} s", count, seconds(to_line), seconds(to_step)]
