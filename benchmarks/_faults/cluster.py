"""A job on the test cluster: an SPMDJob, or an Indexed Job that is made anew when it fails."""

import itertools
import time
from typing import Any

from benchmarks._faults.contender import Contender, Recovery
from benchmarks._faults.notes import Step
from benchmarks._faults.program import PLAIN_JAX, Program
from tests.cluster.client import Namespace
from tests.jobs import env, eventually
from tests.testcluster import images

POD_DELETED = "Pod deleted"
_numbers = itertools.count()


class ClusterJob(Contender):
    def __init__(self, namespace: Namespace, program: Program, grace: int = 1) -> None:
        self.namespace, self.cluster = namespace, namespace.cluster
        self.name, self._grace = f"job{next(_numbers)}", grace
        self.image = images.STOCK_JAX if program.script == PLAIN_JAX else images.JAX
        self.path: str | None = None
        super().__init__(program, namespace.folder / self.name)

    def template(self, main: dict[str, Any], **pod: Any) -> dict[str, Any]:
        # The same for all. A pod that asks for no CPU is starved beside one that asks for some.
        resources = {"requests": {"cpu": "100m"}}
        main = main | {"workingDir": f"/shared/{self.name}", "resources": resources}
        template = self.namespace.template(main, terminationGracePeriodSeconds=self._grace, **pod)
        return template | {"metadata": {"labels": {"benchmark": self.name}}}

    def job_spec(self, coordinator: str, main: dict[str, Any], **pod: Any) -> dict[str, Any]:
        """For a Kubernetes Job, whose pods have no supervisor to set their variables."""
        hosts = self.program.hosts
        variables = env(
            JAX_COORDINATOR_ADDRESS=f"{coordinator}:8600",
            JAX_NUM_PROCESSES=str(hosts),
            JAX_PROCESS_ID="$(JOB_COMPLETION_INDEX)",
            JAX_PLATFORMS="cpu",
            TPU_SKIP_MDS_QUERY="1",
            **self.variables,
        )
        index = field("JOB_COMPLETION_INDEX", "labels['batch.kubernetes.io/job-completion-index']")
        main = main | {"image": self.image, "env": [index, *variables, *main.get("env", [])]}
        sizes = {"completionMode": "Indexed", "completions": hosts, "parallelism": hosts}
        return sizes | {"template": self.template(main, **pod)}

    def create(self, collection: str, **body: Any) -> None:
        self.cluster.send("POST", collection, body | {"metadata": {"name": self.name}})
        self.path = f"{collection}/{self.name}"

    def pods(self) -> list[Any]:
        pods = self.cluster.get(self._selected)["items"]
        return sorted(pods, key=lambda pod: pod["metadata"]["name"])

    def lose_a_pod(self) -> Recovery:
        name = self.pods()[-1]["metadata"]["name"]
        fault = Step(self.notes.steps()[-1].step, time.time())
        self.cluster.send("DELETE", f"{self.namespace.core}/pods/{name}")
        self.recover()
        return Recovery(fault, self.start_after(fault.time))

    def output(self) -> str:
        logs = ["logs", f"--selector=benchmark={self.name}", "--tail=30", "--ignore-errors"]
        return self.namespace.kubectl("get", "pods") + self.namespace.kubectl(*logs)

    def remove(self) -> None:
        if self.path:
            self.cluster.send("DELETE", f"{self.path}?propagationPolicy=Background")
        gone = f"{self._selected}&gracePeriodSeconds=1"
        self.until(lambda: not self.cluster.send("DELETE", gone)["items"])

    @property
    def _selected(self) -> str:
        return f"{self.namespace.core}/pods?labelSelector=benchmark={self.name}"


class SPMDJob(ClusterJob):
    def start(self) -> None:
        spec = self.spec() | {"image": self.image, "template": self.template({})}
        self.path = self.namespace.submit(self.name, **spec).path


class IndexedJob(ClusterJob):
    """Deleted and created again as soon as a pod fails or is deleted, as JobSet does by default."""

    def start(self) -> None:
        selector = {"benchmark": self.name}
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
        self.create(f"{self.namespace.core}/services", spec=service)
        self._create_job()

    def recover(self) -> None:
        def is_lost(pod: Any) -> bool:
            return pod["status"]["phase"] == "Failed" or "deletionTimestamp" in pod["metadata"]

        eventually(lambda: any(map(is_lost, self.pods())), seconds=400)
        self.cluster.send("DELETE", f"{self.path}?propagationPolicy=Background")
        eventually(lambda: not self.pods())
        self._create_job()

    def _create_job(self) -> None:
        main, coordinator = {"command": self.program.command}, f"{self.name}-0.{self.name}"
        spec = self.job_spec(coordinator, main, subdomain=self.name, restartPolicy="Never")
        jobs = f"/apis/batch/v1/namespaces/{self.namespace.name}/jobs"
        self.create(jobs, spec=spec | {"backoffLimit": 0})


def field(name: str, path: str) -> dict[str, Any]:
    """A variable that holds a part of the pod's metadata."""
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.{path}"}}}
