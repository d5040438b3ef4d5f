"""The client's requests: they ride out the API server's restarts, and renew an expired token."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TypeVar

from spmdjob.api.base import Json
from spmdjob.api_server import Api, ApiError
from spmdjob.client.kubeconfig import Login
from spmdjob.errors import ClusterError

_Answer = TypeVar("_Answer")

# A wrong address should be told of at once. A control plane's upgrade takes minutes.
_FIRST_CONTACT_SECONDS, _OUTAGE_SECONDS = 4, 600
# A server that has just started refuses everyone, and knows no custom kind, until it has read them.
_WARM_UP_SECONDS = 20
_LONGEST_PAUSE_SECONDS = 4
_RENEWAL_GAP_SECONDS = 1


class Connection:
    def __init__(self, log_in: Callable[[], Login], remark: Callable[[str], None]) -> None:
        self._log_in, self.remark = log_in, remark
        self._apis: list[Api] = []
        login = log_in()
        self._adopt(login)
        self.namespace = login.namespace
        self.server = login.configuration.host
        self.outage_seconds = _OUTAGE_SECONDS
        self._has_answered = self._is_down = False
        self._warming_until = self._renewed_at = 0.0
        self._renewing = asyncio.Lock()

    @property
    def api(self) -> Api:
        return self._apis[-1]

    @property
    def is_warming_up(self) -> bool:
        return time.monotonic() < self._warming_until

    async def aclose(self) -> None:
        for api in self._apis:
            await api.aclose()

    async def request(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        """It may be sent twice. Raises ApiError for a refusal that is about the request itself."""
        return await self.persist(lambda: self.api.request(method, path, body, query=query))

    async def read_all(self, path: str, query: Mapping[str, str]) -> tuple[list[Json], str]:
        """The objects, and the version from which to watch them."""

        async def read() -> tuple[list[Json], str]:
            pages = [page async for page in self.api.pages(path, query)]
            items = [item for page in pages for item in page["items"] or []]
            return items, pages[-1]["metadata"]["resourceVersion"]

        return await self.persist(read)

    async def follow(self, path: str, query: Mapping[str, str]) -> AsyncIterator[dict[str, Json]]:
        """The objects by UID, now and after each change. One that goes is seen as it last was."""
        while True:
            items, version = await self.read_all(path, query)
            objects = {item["metadata"]["uid"]: item for item in items}
            yield objects
            try:
                while True:
                    async for event in self.api.watch(path, query, version):
                        version = event["object"]["metadata"]["resourceVersion"]
                        if event["type"] != "BOOKMARK":
                            objects[uid := event["object"]["metadata"]["uid"]] = event["object"]
                            yield objects
                            if event["type"] == "DELETED":
                                del objects[uid]
                                yield objects
            except ApiError:
                # The list says whether it matters. With no right to watch, this is polling.
                await asyncio.sleep(1)

    async def persist(self, ask: Callable[[], Awaitable[_Answer]]) -> _Answer:
        began, renewed, pause = time.monotonic(), False, 0.25
        while True:
            try:
                answer = await ask()
            except ApiError as error:
                if error.status == 401 and not renewed:
                    await self._renew()
                    renewed = True
                    continue
                self._bear(error, time.monotonic() - began)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                if self._is_down:
                    self.remark("the API server answers again")
                self._has_answered, self._is_down = True, False
                return answer

    async def _renew(self) -> None:
        """Many requests may find at once that the token has expired. The first renews it."""
        async with self._renewing:
            if time.monotonic() > self._renewed_at + _RENEWAL_GAP_SECONDS:
                self._adopt(await asyncio.to_thread(self._log_in))
                self._renewed_at = time.monotonic()

    def _bear(self, error: ApiError, waited: float) -> None:
        """Raises, unless the request is worth sending again."""
        if error.transient or error.status >= 500:
            if waited > (self.outage_seconds if self._has_answered else _FIRST_CONTACT_SECONDS):
                raise ClusterError(f"cannot reach the cluster at {self.server}: {error}")
            if self._has_answered and not self._is_down:
                minutes, seconds = divmod(self.outage_seconds, 60)
                limit = f"{minutes} minutes" if minutes else f"{seconds} s"
                self.remark(f"{error}; trying again for up to {limit}")
                self._is_down = True
            self._warming_until = time.monotonic() + _WARM_UP_SECONDS
            return
        unknown_kind = error.status == 404 and _is_about_the_kind(error)
        if error.status not in (401, 403) and not unknown_kind:
            self._has_answered = True
            raise error
        if self.is_warming_up:
            return
        if unknown_kind:
            raise ClusterError(f"{self.server} does not know SPMDJobs; install spmdjob's chart")
        if error.status == 401:
            raise ClusterError(f"{self.server} does not accept your credentials; log in again")
        raise Refused(str(error))

    def _adopt(self, login: Login) -> None:
        # The old one stays open, for the streams that it carries.
        try:
            self._apis.append(Api(login.configuration))
        except (OSError, ssl.SSLError) as error:
            raise ClusterError(f"cannot read the kubeconfig's certificates: {error}") from None


class Refused(ClusterError):
    """The caller lacks a right, or the namespace its quota."""


def _is_about_the_kind(error: ApiError) -> bool:
    return "404 page not found" in str(error) or "find the requested resource" in str(error)
