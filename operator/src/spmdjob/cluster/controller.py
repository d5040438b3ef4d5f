"""One pass over one job: read, decide, store the status, act. In that order, always."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from spmd_supervisor import wire
from spmdjob.api.base import API_VERSION, KIND, Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Status, format_time
from spmdjob.cluster.api import Api, ApiError, core_path, job_path
from spmdjob.cluster.creator import AT_A_TIME, Creator
from spmdjob.cluster.keys import job_secret
from spmdjob.cluster.view import View
from spmdjob.gang.actions import Actions
from spmdjob.gang.decide import decide, report_seconds
from spmdjob.gang.events import Event
from spmdjob.gang.manifests import Installer
from spmdjob.gang.pod_status import EXPIRED_DEADLINE
from spmdjob.gang.world import Pod, World
from spmdjob.link import Links

_log = logging.getLogger(__name__)
_EVENT_CHARACTERS = 1024


@dataclass(frozen=True)
class Context:
    api: Api
    view: View
    installer: Installer
    key: bytes


class Outdated(Exception):
    """The job has changed or gone since it was read."""


class Controller:
    """It lasts as long as one job, by UID, and holds nothing that cannot be found out again."""

    def __init__(self, context: Context, job: SPMDJob, wake: Callable[[], None]) -> None:
        self._api, self._view = context.api, context.view
        self.job = job
        self._namespace = job.metadata.namespace or ""
        self._path = job_path(self._namespace, job.name)
        self.look_seconds = report_seconds(job.spec.shape.hosts)
        secret = job_secret(context.key, job.metadata.uid or "")
        self._links = Links(secret, self.look_seconds, wake)
        self._creator = Creator(context.api, context.installer, secret)
        self._wake = wake

    def close(self) -> None:
        self._links.close()

    async def reconcile(self) -> bool:
        """Returns whether the job is at rest."""
        decision = decide(self.job, self._observe())
        actions = replace(decision.actions, create=self._creator.due(decision.actions.create))
        if decision.status is not None:
            await self._store(decision.status)
        elif actions.touch_pods:
            await self._confirm()
        self._links.send(actions.order, actions.slice_orders)
        await asyncio.gather(self._act(actions), *map(self._announce, decision.events))
        return actions.at_rest and not self._creator.awaits_pods

    def _observe(self) -> World:
        shape = self.job.spec.shape
        hosts = self._links.hosts((pod, wire.PORT) for pod in self._view.pods(self.job))
        for host_id, host in hosts.items():
            if (since := self._view.node_unready_since(host.pod.node)) is not None:
                hosts[host_id] = replace(host, node_unready_since=since)
        self._creator.saw(hosts, complete=len(hosts) == shape.hosts)
        return World(time.time(), shape, hosts, self._creator.refusal)

    async def _store(self, status: Status) -> None:
        # The resourceVersion makes this conditional: of two deciders, only one gets to act.
        metadata = self.job.metadata
        body = {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": {"name": metadata.name, "resourceVersion": metadata.resource_version},
            "status": status.to_json(),
        }
        try:
            stored = await self._api.request("PUT", f"{self._path}/status", body)
        except ApiError as error:
            if error.status in (404, 409):
                raise Outdated from error
            raise
        self.job = SPMDJob.from_server(stored)

    async def _confirm(self) -> None:
        """With no write to prove it, check that the job decided on is still the job."""
        stored = await self._api.get(self._path)
        if (
            not stored
            or stored["metadata"]["resourceVersion"] != self.job.metadata.resource_version
        ):
            raise Outdated

    async def _act(self, actions: Actions) -> None:
        expire = {"spec": {"activeDeadlineSeconds": EXPIRED_DEADLINE}}
        changes: list[tuple[str, Pod, Json]] = [
            *(("DELETE", p, {"preconditions": {"uid": p.uid}}) for p in actions.delete),
            *(
                ("DELETE", p, {"preconditions": {"uid": p.uid}, "gracePeriodSeconds": 0})
                for p in actions.force_delete
            ),
            *(("PATCH", p, expire | {"metadata": {"uid": p.uid}}) for p in actions.expire),
        ]
        for start in range(0, len(changes), AT_A_TIME):
            await asyncio.gather(*(self._change(*c) for c in changes[start : start + AT_A_TIME]))
        if actions.create:
            await self._creator.create(self.job, actions.create)
            self._wake()

    async def _change(self, method: str, pod: Pod, body: Json) -> None:
        name = pod.id.name(self.job.name)
        try:
            await self._api.request(method, core_path(self._namespace, "pods", name), body)
        except ApiError as error:
            if error.status not in (404, 409):  # Gone already, or another pod has the name.
                raise

    async def _announce(self, event: Event) -> None:
        metadata = self.job.metadata
        _log.info("%s/%s: %s: %s", self._namespace, metadata.name, event.reason, event.message)
        now = format_time(int(time.time()))
        body = {
            "metadata": {"generateName": f"{metadata.name}-"},
            "involvedObject": {
                "apiVersion": API_VERSION,
                "kind": KIND,
                "namespace": self._namespace,
                "name": metadata.name,
                "uid": metadata.uid,
            },
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message[:_EVENT_CHARACTERS],
            "source": {"component": "spmdjob"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._api.request("POST", core_path(self._namespace, "events"), body)
        except ApiError as error:
            _log.warning("%s/%s: an event was lost: %s", self._namespace, metadata.name, error)
