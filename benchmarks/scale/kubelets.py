"""Stands in for the scheduler and the kubelets: binds each pod, and starts a simulated host."""

import asyncio
import base64
import itertools
from collections.abc import AsyncIterator, Mapping

from benchmarks.scale.client import AT_A_TIME, Client, each
from benchmarks.scale.hosts import Fleet, Hosts
from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.setup import SECRET_VARIABLE
from spmdjob.api.base import Json
from spmdjob.pods import names
from spmdjob.pods.scheduling import Site

# Of everything that a run leaves in the cluster.
LABEL = "benchmark-scale"
ACCELERATOR, HOSTS_PER_SLICE = "v6e-64", 16


async def add_nodes(client: Client, count: int) -> None:
    """Until there are so many, in pools of one slice."""

    async def add(number: int) -> None:
        labels = {LABEL: "", Site.pool_label: f"simulated-{number // HOSTS_PER_SLICE}"}
        node = {
            "metadata": {"name": f"simulated-{number}", "labels": labels},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        }
        await client.send("POST", "/api/v1/nodes", node)

    await each(range(len(await client.names("/api/v1/nodes", LABEL)), count), add)


class Kubelets:
    def __init__(
        self, client: Client, core: str, hosts: Hosts, fleets: Mapping[str, Fleet]
    ) -> None:
        self._client, self._core, self._hosts, self._fleets = client, core, hosts, fleets
        self._work: asyncio.Queue[tuple[str, Json]] = asyncio.Queue()
        self._pools: dict[str, int] = {}
        self._free_pools = itertools.count()
        self._secrets: dict[str, asyncio.Task[Json]] = {}

    async def run(self, pod_events: AsyncIterator[Json]) -> None:
        taken = set()
        async with asyncio.TaskGroup() as group:
            for _ in range(AT_A_TIME):
                group.create_task(self._serve())
            async for event in pod_events:
                metadata, spec = event["object"]["metadata"], event["object"]["spec"]
                ours = metadata.get("labels", {}).get(names.JOB_LABEL) in self._fleets
                if ours and not spec.get("schedulingGates") and metadata["uid"] not in taken:
                    taken.add(metadata["uid"])
                    self._work.put_nowait(("start", _essentials(metadata, spec)))

    async def _serve(self) -> None:
        while True:
            verb, pod = await self._work.get()
            await (self._start(pod) if verb == "start" else self._end(pod))

    async def _start(self, pod: Json) -> None:
        path = f"{self._core}/pods/{pod['name']}"
        binding = {"metadata": {"name": pod["name"]}, "target": {"name": self._node(pod["labels"])}}
        await self._client.send("POST", f"{path}/binding", binding)
        host = self._hosts.add(
            self._fleets[pod["labels"][names.JOB_LABEL]],
            wire.Credentials(await self._secret(pod["secret"]), pod["uid"]),
            lambda: self._work.put_nowait(("end", pod)),
        )
        status = _status("Running", {"running": {}}) | {"podIP": host.address}
        await self._client.send("PATCH", f"{path}/status", {"status": status})

    async def _end(self, pod: Json) -> None:
        status = _status("Succeeded", {"terminated": {"exitCode": 0}})
        path = f"{self._core}/pods/{pod['name']}/status"
        await self._client.send("PATCH", path, {"status": status})

    def _node(self, labels: Json) -> str:
        """A pool for each TPU slice. Jobs on the CPU share the first nodes."""
        key = labels.get(names.SLICE_KEY_LABEL)
        if key and key not in self._pools:
            self._pools[key] = next(self._free_pools)
        number = self._pools.get(key, 0) * HOSTS_PER_SLICE + int(labels[names.HOST_LABEL])
        return f"simulated-{number}"

    async def _secret(self, name: str) -> str:
        if name not in self._secrets:
            reading = self._client.get(f"{self._core}/secrets/{name}")
            self._secrets[name] = asyncio.create_task(reading)
        return base64.b64decode((await self._secrets[name])["data"]["secret"]).decode()


def _essentials(metadata: Json, spec: Json) -> Json:
    (secret,) = (e for e in spec["containers"][0]["env"] if e["name"] == SECRET_VARIABLE)
    kept = {key: metadata[key] for key in ("name", "uid", "labels")}
    return kept | {"secret": secret["valueFrom"]["secretKeyRef"]["name"]}


def _status(phase: str, state: Json) -> Json:
    return {"phase": phase, "containerStatuses": [{"name": "main", "state": state}]}
