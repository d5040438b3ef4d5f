"""Lets one replica at a time decide, through a Lease.

kopf's peering takes 48 s to fail over and does not stop a leader that has been cut off. The
client's own leader election lets both work at once in that case.

The Lease has a thread, an event loop and connections of its own. So a renewal never waits behind
the work for a large job, and a leader that is cut off exits in time, however busy it is.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any, TypeVar

from spmdjob.api.base import Json
from spmdjob.api_server import Api, ApiError

_log = logging.getLogger(__name__)
_DURATION_SECONDS = 15
# A leader gives up this long after its last renewal began, well before another may take over.
_RENEW_WITHIN_SECONDS = 10
_RETRY_SECONDS = 2
_RELEASE_SECONDS = 2
_Result = TypeVar("_Result")


class LeaseLost(Exception):
    pass


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, identity: str) -> None:
        """`api` must be unused, and the Lease's alone. The Lease closes it."""
        self._api, self._name, self._identity = api, name, identity
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._path = f"{self._leases}/{name}"
        self._renewed = 0.0
        self.problem: str | None = "the Lease has not been read yet"
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="lease", daemon=True).start()

    async def acquire(self) -> None:
        await self._aside(self._acquire())

    def keep(self, on_loss: Callable[[Exception], None]) -> None:
        """Renews until the release. `on_loss` is called from the Lease's thread."""

        async def keep() -> None:
            try:
                await self._keep()
            except Exception as error:
                on_loss(error)

        self._keeping = asyncio.run_coroutine_threadsafe(keep(), self._loop)

    async def release(self) -> None:
        self._keeping.cancel()
        await self._aside(self._release())

    async def aclose(self) -> None:
        await self._aside(self._api.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _aside(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Future[_Result]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _acquire(self) -> None:
        """Expiry is timed on our own clock, from when we saw the Lease last change."""
        version, changed = None, time.monotonic()
        while True:
            try:
                stored = await self._api.get(self._path)
                self.problem = None
                if stored and stored["metadata"]["resourceVersion"] != version:
                    version, changed = stored["metadata"]["resourceVersion"], time.monotonic()
                expired = time.monotonic() - changed > _DURATION_SECONDS
                if _holder(stored) in ("", self._identity) or expired:
                    return await self._write(stored, self._identity)
            except ApiError as error:
                if error.status != 409:
                    self.problem = f"cannot take the Lease {self._name}: {error}"
                    _log.warning("%s", self.problem)
            await asyncio.sleep(_RETRY_SECONDS / 2)

    async def _keep(self) -> None:
        while True:
            try:
                async with asyncio.timeout(
                    self._renewed + _RENEW_WITHIN_SECONDS - time.monotonic()
                ):
                    await self._renew()
            except TimeoutError:
                raise LeaseLost("the Lease could not be renewed in time") from None

    async def _release(self) -> None:
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_RELEASE_SECONDS):
                stored = await self._api.get(self._path)
                if _holder(stored) == self._identity:
                    await self._write(stored, "")

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                stored = await self._api.get(self._path)
                if _holder(stored) not in ("", self._identity):
                    raise LeaseLost(f"the Lease was taken by {_holder(stored)}")
                return await self._write(stored, self._identity)
            except ApiError as error:
                _log.warning("cannot renew the Lease: %s", error)

    async def _write(self, stored: Json | None, holder: str) -> None:
        began = time.monotonic()
        spec = {
            "holderIdentity": holder,
            "leaseDurationSeconds": _DURATION_SECONDS,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        if stored is None:
            lease = {"metadata": {"name": self._name}, "spec": spec}
            await self._api.request("POST", self._leases, lease)
        else:
            await self._api.request("PUT", self._path, stored | {"spec": spec})
        self._renewed = began


def _holder(lease: Json | None) -> str:
    return str((lease or {}).get("spec", {}).get("holderIdentity") or "")
