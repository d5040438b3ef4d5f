"""Reads and writes one job's Workload, and looks up what it refers to."""

import time
from urllib.parse import quote

from spmdjob.api.base import Json
from spmdjob.api.job import SPMDJob
from spmdjob.api_server import Api, ApiError
from spmdjob.cluster.view import View
from spmdjob.gang import queueing
from spmdjob.gang.names import QUEUE_LABEL
from spmdjob.gang.scheduling import Site
from spmdjob.gang.world import Queue

_KUEUE = f"/apis/{queueing.API_VERSION}"
_PRIORITY_CLASSES = {
    "WorkloadPriorityClass": f"{_KUEUE}/workloadpriorityclasses",
    "PriorityClass": "/apis/scheduling.k8s.io/v1/priorityclasses",
}
_RETRY_SECONDS = 5


class Kueue:
    def __init__(self, api: Api, view: View, site: Site) -> None:
        self._api, self._view, self._site = api, view, site
        self._flavors: dict[str, Json] = {}
        self._refusal, self._refused_until = "", 0.0

    async def observe(self, job: SPMDJob) -> Queue | None:
        stored = self._view.workload(job)
        if stored is None and not queueing.queue_name(job):
            return None
        absence = self._view.kueue_absence
        if problem := absence or self._view.kueue_problem:
            problem = f"the job has the label {QUEUE_LABEL}, but {problem}"
            return Queue(problem=problem, absent=absence is not None)
        if stored is None and time.monotonic() < self._refused_until:
            return Queue(problem=self._refusal)
        flavors = {}
        for name in queueing.flavor_names(stored or {}):
            try:
                flavors[name] = self._flavors.get(name) or await self._flavor(name)
            except ApiError as error:
                return Queue(problem=f"cannot read the flavor that Kueue chose: {error}")
        self._flavors = flavors
        return Queue(stored, flavors)

    async def take(self, job: SPMDJob, step: queueing.Step) -> None:
        path = f"{_KUEUE}/namespaces/{job.metadata.namespace}/workloads"
        try:
            if step.workload is None:
                await self._create(job, path)
                return
            metadata = step.workload["metadata"]
            if step.verb == "delete":
                precondition = {"preconditions": {"uid": metadata["uid"]}}
                await self._api.request("DELETE", f"{path}/{metadata['name']}", precondition)
            else:
                await self._api.request("PUT", f"{path}/{metadata['name']}/status", step.workload)
        except ApiError as error:
            if error.status not in (404, 409):  # Our copy is behind, and will catch up.
                raise

    async def _flavor(self, name: str) -> Json:
        flavor = await self._api.request("GET", f"{_KUEUE}/resourceflavors/{name}")
        return {"nodeLabels": {}, **flavor.get("spec", {})}

    async def _create(self, job: SPMDJob, path: str) -> None:
        try:
            priority = 0
            if reference := queueing.priority_reference(job):
                classes = _PRIORITY_CLASSES[reference["kind"]]
                name = quote(reference["name"], safe="")
                priority = (await self._api.request("GET", f"{classes}/{name}"))["value"]
            await self._api.request("POST", path, queueing.workload(job, self._site, priority))
        except ApiError as error:
            if error.transient or error.status == 409:
                raise
            self._refusal = f"cannot create the job's Workload: {error}"
            self._refused_until = time.monotonic() + _RETRY_SECONDS
