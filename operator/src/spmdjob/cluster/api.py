"""The Kubernetes client, with plain JSON in and out.

The client's typed methods refuse legal pods, such as one with `google.com/tpu: 4` or a field newer
than the client, and cost twice the time. So requests go through its `call_api`.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping, Sequence

import aiohttp
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration

from spmdjob.api.base import API_VERSION, PLURAL, Json

_REQUEST_SECONDS = 20
_WATCH_SECONDS = 30
_PAGE = "500"
_THROTTLED_TRIES = 5
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


class ApiError(Exception):
    """The status is 0 if the server did not answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def job_path(namespace: str, name: str) -> str:
    return f"/apis/{API_VERSION}/namespaces/{namespace}/{PLURAL}/{name}"


def core_path(namespace: str, plural: str, name: str = "") -> str:
    return f"/api/v1/namespaces/{namespace}/{plural}/{name}".rstrip("/")


def paths_in(namespaces: Sequence[str], root: str, plural: str) -> list[str]:
    """No namespaces means all."""
    return [f"{root}/namespaces/{name}/{plural}" for name in namespaces] or [f"{root}/{plural}"]


class Api:
    def __init__(self, configuration: Configuration) -> None:
        self._client = ApiClient(configuration)

    async def aclose(self) -> None:
        await self._client.close()  # type: ignore[no-untyped-call]

    async def request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        query: Mapping[str, str] | None = None,
        accept: str = "application/json",
    ) -> Json:
        response = await self._open(method, path, body, query or {}, accept, _REQUEST_SECONDS)
        try:
            async with response:
                answer: Json = json.loads(await response.read())
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise _no_answer(error) from error
        return answer

    async def get(self, path: str) -> Json | None:
        try:
            return await self.request("GET", path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def pages(
        self, path: str, query: Mapping[str, str], *, metadata_only: bool = False
    ) -> AsyncIterator[Json]:
        accept = _METADATA_ONLY if metadata_only else "application/json"
        query = {**query, "limit": _PAGE}
        while True:
            page = await self.request("GET", path, query=query, accept=accept)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query = {**query, "continue": token}

    async def watch(self, path: str, query: Mapping[str, str], version: str) -> AsyncIterator[Json]:
        """Events for a short while. The server must then end it, so silence is soon noticed."""
        query = {**query, "watch": "true", "allowWatchBookmarks": "true"}
        query |= {"resourceVersion": version, "timeoutSeconds": str(_WATCH_SECONDS)}
        response = await self._open(
            "GET", path, None, query, "application/json", _WATCH_SECONDS + 10
        )
        try:
            async with response:
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"]["code"], event["object"]["message"])
                    yield event
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise _no_answer(error) from error

    async def _open(
        self,
        method: str,
        path: str,
        body: Json | None,
        query: Mapping[str, str],
        accept: str,
        seconds: float,
    ) -> aiohttp.ClientResponse:
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        tries = 0
        while True:
            try:
                _, url, headers, _, _ = await self._client.param_serialize(
                    method,
                    path,
                    query_params=list(query.items()),
                    header_params={"Accept": accept, "Content-Type": kind},
                    auth_settings=["BearerToken"],
                )
                reply = await self._client.call_api(method, url, headers, body, None, seconds)
                response: aiohttp.ClientResponse = reply.response
                if response.ok:
                    return response
                text = await response.text(errors="replace")
            except (aiohttp.ClientError, TimeoutError) as error:
                raise _no_answer(error) from error
            tries += 1
            if response.status != 429 or tries == _THROTTLED_TRIES:
                raise ApiError(response.status, _message(text))
            pause = response.headers.get("Retry-After", "")
            await asyncio.sleep(int(pause) if pause.isdecimal() else 1)


def _no_answer(error: Exception) -> ApiError:
    return ApiError(0, f"the API server did not answer: {str(error) or type(error).__name__}")


def _message(text: str) -> str:
    try:
        return str(json.loads(text)["message"])
    except (ValueError, KeyError, TypeError):
        return text[:500]
