"""A namespace whose jobs run on simulated hosts, and the moves that the measures have in common."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from benchmarks.scale.client import Client, until
from benchmarks.scale.hosts import Fleet, Hosts
from benchmarks.scale.kubelets import ACCELERATOR, HOSTS_PER_SLICE, LABEL, Kubelets
from benchmarks.scale.stage import empty
from spmdjob.api.base import API_VERSION, PLURAL, Json
from tests.jobs import manifest


def job_manifest(name: str, hosts: int, **spec: Any) -> Json:
    """Of TPU slices, or on the CPU if it is smaller than one."""
    if hosts < HOSTS_PER_SLICE:
        return manifest(name, hosts=hosts, **spec)
    return manifest(name, accelerator=ACCELERATOR, slices=hosts // HOSTS_PER_SLICE, **spec)


@contextlib.asynccontextmanager
async def own_namespace(client: Client) -> AsyncIterator[str]:
    name = f"scale-{secrets.token_hex(4)}"
    namespace = {"metadata": {"name": name, "labels": {LABEL: ""}}}
    await client.send("POST", "/api/v1/namespaces", namespace)
    account = {"metadata": {"name": "default"}}
    await client.send("POST", f"/api/v1/namespaces/{name}/serviceaccounts", account)
    yield name
    await empty(client, name)


class Scene:
    def __init__(self, client: Client, namespace: str) -> None:
        self.client, self.namespace = client, namespace
        self.core = f"/api/v1/namespaces/{namespace}"
        self.jobs = f"/apis/{API_VERSION}/namespaces/{namespace}/{PLURAL}"
        self.fleets: dict[str, Fleet] = {}
        self.statuses: dict[str, Json] = {}

    async def submit(self, name: str, hosts: int, **spec: Any) -> None:
        self.fleets[name] = Fleet(hosts)
        await self.client.send("POST", self.jobs, job_manifest(name, hosts, **spec))

    async def start(self, name: str, hosts: int, **spec: Any) -> float:
        """Seconds to the last `run` order."""
        began = time.monotonic()
        await self.submit(name, hosts, **spec)
        await self.started(name)
        return self.fleets[name].ordered_at - began

    async def started(self, name: str) -> None:
        await until(lambda: self.fleets[name].attempt >= 0)

    async def restart(self, name: str, *, peers_follow: bool = False) -> float:
        """Seconds from a failure's report to the last `run` order."""
        fleet = self.fleets[name]
        attempt, began = fleet.attempt, fleet.fail(peers_follow=peers_follow)
        await until(lambda: fleet.attempt > attempt)
        return fleet.ordered_at - began

    async def train(self, name: str, *, redo: bool = False) -> None:
        """Until the operator has seen new steps, so that the next failure meets no back-off."""
        fleet = self.fleets[name]
        if redo:
            fleet.train(0)
            await until(lambda: self._is(name, "redoing"))
        fleet.train(1000 * (fleet.attempt + 1))
        await until(lambda: self._is(name, "training"))

    def _is(self, name: str, activity: str) -> bool:
        status = self.statuses.get(name, {})
        current = status.get("attempt") == self.fleets[name].attempt and "step" in status
        return current and status["timeSpent"]["activity"] == activity

    async def follow(self, job_events: AsyncIterator[Json]) -> None:
        async for event in job_events:
            name = event["object"]["metadata"]["name"]
            self.statuses[name] = event["object"].get("status", {})
            if event["type"] == "DELETED":
                del self.statuses[name]


@contextlib.asynccontextmanager
async def new_scene(client: Client) -> AsyncIterator[Scene]:
    hosts = Hosts()
    async with own_namespace(client) as namespace, hosts.listening(), asyncio.TaskGroup() as group:
        scene = Scene(client, namespace)
        kubelets = Kubelets(client, scene.core, hosts, scene.fleets)
        tasks = [
            group.create_task(kubelets.run(await client.watch(f"{scene.core}/pods"))),
            group.create_task(scene.follow(await client.watch(scene.jobs))),
        ]
        yield scene
        for task in tasks:
            task.cancel()
