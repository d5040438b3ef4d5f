"""From a failure to the first step again, on the test cluster, against an Indexed Job.

The Job is deleted and created again as soon as one of its pods fails or is deleted, as JobSet does.
Both run the same plain JAX script on two hosts, in an image that holds nothing of ours.
"""

import contextlib
import json
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from tests.cluster.client import Cluster, Namespace
from tests.jobs import env, eventually, script
from tests.testcluster import images, lifecycle, machine

RUNS, POD_RUNS = 21, 7
TRAINER = """
import os, time
started = time.time()
import itertools, jax
from jax.experimental import multihost_utils
name, host = os.environ["NAME"], int(os.environ["JOB_COMPLETION_INDEX"])
address = os.environ["JAX_COORDINATOR_ADDRESS"]
jax.distributed.initialize(address, 2, host, cluster_detection_method="deactivate")
for step in itertools.count():
    multihost_utils.process_allgather(step)
    # By the clock, as if it resumed: an attempt that gets no further is met with a back-off.
    print("step", int(time.time() * 5), flush=True)
    if step == 0:
        with open(f"{name}.{host}", "a") as file: print(started, time.time(), file=file)
    if host == 1 and os.path.exists(f"{name}.failure"):
        failure = open(f"{name}.failure").read()
        os.rename(f"{name}.failure", f"{name}.met")
        os.utime(f"{name}.met")
        if failure == "crash": os._exit(1)
        raise RuntimeError
    time.sleep(0.2)
"""
FOOTPRINT = """
    def seconds(): return sum(map(int, open("/proc/1/stat").read().split()[13:15])) / 100
    def resident(pid): return int(open(f"/proc/{pid}/statm").read().split()[1]) * 4096 / 1e6
    began, used = time.time(), seconds()
    for step in range(300):
        print("step", step, "loss 2.3456")
        time.sleep(0.1)
    share = (seconds() - used) / (time.time() - began)
    open("footprint", "w").write(f"{share} {resident(1)} {resident('self')}")
"""


class Recovery(NamedTuple):
    """Seconds from a failure to the first step, and the parts of that."""

    seconds: float
    # Until the script's first line ran on the last host. The rest is the script's own start-up.
    to_start: float
    since_gone: float | None


class Contender:
    """One job, and the failures that it is put through."""

    def __init__(self, namespace: Namespace, name: str, grace: int) -> None:
        self.namespace, self.cluster, self.name = namespace, namespace.cluster, name
        self.template = namespace.template(terminationGracePeriodSeconds=grace)
        self.cold_starts: list[float] = []
        self.start()
        self.first_step(0)

    def start(self) -> None:
        self.path = self.namespace.submit(
            self.name,
            hosts=2,
            image=images.STOCK_JAX,
            command=["python", "-c", TRAINER],
            env=env(NAME=self.name),
            template=self.template,
            restart={"maxRestarts": 99},
            progress={"stepPattern": r"step (\d+)"},
        ).path

    def recover(self) -> None:
        """The operator does that."""

    def pods(self) -> list[Any]:
        pods = sorted(self.namespace.items("pods"), key=lambda pod: pod["metadata"]["name"])
        return [pod for pod in pods if pod["metadata"]["name"].startswith(f"{self.name}-")]

    def first_step(self, attempt: int) -> float:
        def lines(host: int) -> list[str]:
            path = self.namespace.folder / f"{self.name}.{host}"
            return path.read_text().splitlines()[attempt:] if path.exists() else []

        eventually(lambda: lines(0) and lines(1))
        started, stepped = zip(
            *(map(float, lines(host)[0].split()) for host in (0, 1)), strict=True
        )
        self.cold_starts.append(max(stepped) - max(started))
        return max(stepped)

    def suffer(self, failure: str) -> Recovery:
        time.sleep(2.5)
        folder, gone = self.namespace.folder, None
        if failure == "pod deleted":
            uid, name = (self.pods()[1]["metadata"][key] for key in ("uid", "name"))
            began = time.time()
            self.cluster.send("DELETE", f"{self.namespace.core}/pods/{name}")
            with ThreadPoolExecutor(1) as pool:
                recovery = pool.submit(self.recover)
                eventually(lambda: uid not in json.dumps(self.pods()))
                gone = time.time()
                recovery.result()
        else:
            (folder / f"{self.name}.draft").write_text(failure)
            (folder / f"{self.name}.draft").rename(folder / f"{self.name}.failure")
            self.recover()
        stepped = self.first_step(len(self.cold_starts))
        seconds = stepped - (began if gone else (folder / f"{self.name}.met").stat().st_mtime)
        return Recovery(seconds, seconds - self.cold_starts[-1], gone and stepped - gone)

    def remove(self) -> None:
        self.cluster.send("DELETE", f"{self.path}?propagationPolicy=Background")
        for pod in self.pods():
            path = f"{self.namespace.core}/pods/{pod['metadata']['name']}"
            self.cluster.request("DELETE", f"{path}?gracePeriodSeconds=1")
        eventually(lambda: not self.pods())


class IndexedJob(Contender):
    def start(self) -> None:
        selector = {"batch.kubernetes.io/job-name": self.name}
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
        body = {"metadata": {"name": self.name}, "spec": service}
        self.cluster.request("POST", f"{self.namespace.core}/services", body)
        pod = self.template["spec"] | {"subdomain": self.name, "restartPolicy": "Never"}
        pod["containers"][0] |= {
            "image": images.STOCK_JAX,
            "command": ["python", "-c", TRAINER],
            "env": env(
                NAME=self.name,
                JAX_COORDINATOR_ADDRESS=f"{self.name}-0.{self.name}:8600",
                TPU_SKIP_MDS_QUERY="1",
            ),
        }
        spec = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0}
        jobs = f"/apis/batch/v1/namespaces/{self.namespace.name}/jobs"
        body = {"metadata": {"name": self.name}, "spec": spec | {"template": {"spec": pod}}}
        self.cluster.send("POST", jobs, body)
        self.path = f"{jobs}/{self.name}"

    def recover(self) -> None:
        def is_lost(pod: Any) -> bool:
            return pod["status"]["phase"] == "Failed" or "deletionTimestamp" in pod["metadata"]

        eventually(lambda: any(map(is_lost, self.pods())), seconds=400, pause=0.25)
        self.cluster.send("DELETE", f"{self.path}?propagationPolicy=Background")
        eventually(lambda: not self.pods())
        self.start()


@contextlib.contextmanager
def own_namespace() -> Iterator[Namespace]:
    was_up = lifecycle.is_up()
    if not was_up:
        lifecycle.up()
    namespace = Namespace(Cluster(), f"bench-{int(time.time())}")
    try:
        yield namespace
    finally:
        namespace.remove() if was_up else lifecycle.down()


def main() -> None:
    if obstacle := machine.obstacle():
        print(f"Skipped: {obstacle}.")
        return
    results: dict[tuple[str, str], list[Recovery]] = {}
    cold_starts = []
    with own_namespace() as namespace, ThreadPoolExecutor(1) as pool:
        # After an exception, JAX idles at its exit barrier for 300 s. The rest runs meanwhile.
        slow = IndexedJob(namespace, "slow", grace=1)
        waiting = pool.submit(lambda: (slow.suffer("exception"), slow.remove()))
        for label, kind, grace, failures in [
            ("spmdjob", Contender, 30, {"exception": RUNS, "crash": RUNS, "pod deleted": 1}),
            ("spmdjob, 1 s grace", Contender, 1, {"pod deleted": POD_RUNS}),
            ("Indexed Job, 1 s grace", IndexedJob, 1, {"crash": POD_RUNS, "pod deleted": POD_RUNS}),
            ("Indexed Job", IndexedJob, 30, {"crash": 1, "pod deleted": 1}),
        ]:
            contender = kind(namespace, f"job{len(results)}", grace)
            for failure, runs in failures.items():
                results[failure, label] = [contender.suffer(failure) for _ in range(runs)]
            contender.remove()
            # The script's own, with no supervisor or hook in it.
            cold_starts += contender.cold_starts if kind is IndexedJob else []
        results["exception", "Indexed Job, 1 s grace"] = [waiting.result()[0]]
        watched = {"command": script(FOOTPRINT), "progress": {"stepPattern": r"step (\d+)"}}
        namespace.submit("footprint", **watched).reaches("Succeeded")
        share, resident, bare = map(float, (namespace.folder / "footprint").read_text().split())

    # Means, because start-up times fall in two clusters, between which a median jumps.
    cold = statistics.mean(cold_starts)
    print(
        f"Cold start: {cold:.2f} s, the mean of {len(cold_starts)} under the Indexed Job, "
        f"from {min(cold_starts):.2f} to {max(cold_starts):.2f} s.\n"
    )
    print(
        "| Failure | Run by | Runs | To start, s | To first step, s | To cold start | Once gone |"
    )
    print("|---|---|---|---|---|---|---|")
    for (failure, label), runs in sorted(results.items(), key=lambda row: row[0][0]):
        seconds = statistics.mean(run.seconds for run in runs)
        start = statistics.mean(run.to_start for run in runs)
        after = [run.since_gone / cold for run in runs if run.since_gone is not None]
        gone = f"{statistics.mean(after):.2f}" if after else ""
        cells = f"{len(runs)} | {start:.2f} | {seconds:.2f} | {seconds / cold:.2f} | {gone}"
        print(f"| {failure} | {label} | {cells} |")
    print(
        f"\nThe supervisor: {share:.2%} of a core, and {resident:.1f} MB, "
        f"{resident / bare:.1f} times the small Python script that it runs."
    )
