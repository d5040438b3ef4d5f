"""The least client of the API server: for the stand-ins, and as the bare request loop."""

import asyncio
import json
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

import aiohttp

from spmdjob.api.base import Json
from tests.testcluster import pki
from tests.testcluster.layout import CONTROL_PLANE

AT_A_TIME = 16
_PATIENCE_SECONDS = 600


class Client:
    def __init__(self, token: str | None = None) -> None:
        """With no token, it is the administrator."""
        tls = ssl.create_default_context(cafile=pki.CA)
        if token is None:
            tls.load_cert_chain(pki.certificate("admin"), pki.key("admin"))
        self._session = aiohttp.ClientSession(
            f"https://{CONTROL_PLANE}:6443",
            connector=aiohttp.TCPConnector(ssl=tls),
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=2**20,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def send(self, method: str, path: str, body: Json | None = None) -> bytes:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        data, headers = body and json.dumps(body), {"Content-Type": kind}
        if method in ("PATCH", "DELETE"):  # Nobody reads the answer, so it may be the cheapest.
            headers["Accept"] = "application/vnd.kubernetes.protobuf, application/json"
        async with self._session.request(method, path, data=data, headers=headers) as response:
            answer = await response.read()
        if not response.ok and (method, response.status) != ("DELETE", 404):
            raise RuntimeError(f"{method} {path}: {answer.decode(errors='replace')}")
        return answer

    async def get(self, path: str) -> Json:
        return json.loads(await self.send("GET", path))

    async def watch(self, path: str, *, metadata_only: bool = False) -> AsyncIterator[Json]:
        """What changes from now on."""
        version = (await self.get(f"{path}?limit=1"))["metadata"]["resourceVersion"]

        async def events(version: str) -> AsyncIterator[Json]:
            while True:  # The server ends a watch that has fallen behind.
                url = f"{path}?watch=true&resourceVersion={version}"
                headers = _accepting("PartialObjectMetadata") if metadata_only else {}
                async with self._session.get(url, headers=headers) as response:
                    async for line in response.content:
                        event = json.loads(line)
                        if event["type"] == "ERROR":
                            raise RuntimeError(f"watching {path}: {event['object']['message']}")
                        version = event["object"]["metadata"]["resourceVersion"]
                        yield event

        return events(version)

    async def names(self, path: str, selector: str = "") -> list[str]:
        headers, query = _accepting("PartialObjectMetadataList"), {"labelSelector": selector}
        async with self._session.get(path, params=query, headers=headers) as response:
            return [item["metadata"]["name"] for item in (await response.json())["items"] or []]

    async def delete_all(self, path: str, selector: str = "") -> None:
        # The server deletes a collection one object at a time.
        names = await self.names(path, selector)
        await each(names, lambda name: self.send("DELETE", f"{path}/{name}?gracePeriodSeconds=0"))


def _accepting(kind: str) -> dict[str, str]:
    return {"Accept": f"application/json;as={kind};g=meta.k8s.io;v=v1"}


async def each(items: Iterable[Any], action: Callable[[Any], Awaitable[Any]]) -> None:
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await action(item)

    await asyncio.gather(*(work() for _ in range(AT_A_TIME)))


async def until(probe: Callable[[], Any]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not probe():
        if time.monotonic() > deadline:
            raise TimeoutError(f"it did not happen in {_PATIENCE_SECONDS} s")
        await asyncio.sleep(0.02)
