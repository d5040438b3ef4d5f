"""Lets one replica at a time decide, through a Lease.

kopf's peering takes 48 s to fail over and does not stop a leader that has been cut off. The
client's own leader election lets both work at once in that case.
"""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime

from spmdjob.api.base import Json
from spmdjob.api_server import Api, ApiError

_log = logging.getLogger(__name__)
_DURATION_SECONDS = 15
# A leader gives up this long after its last renewal began, well before another may take over.
_RENEW_WITHIN_SECONDS = 10
_RETRY_SECONDS = 2


class LeaseLost(Exception):
    pass


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, identity: str) -> None:
        self._api, self._name, self._identity = api, name, identity
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._path = f"{self._leases}/{name}"
        self._renewed = 0.0
        self.problem: str | None = "the Lease has not been read yet"

    async def acquire(self) -> None:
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

    async def keep(self) -> None:
        """Renews until cancelled, or raises LeaseLost."""
        while True:
            try:
                async with asyncio.timeout(
                    self._renewed + _RENEW_WITHIN_SECONDS - time.monotonic()
                ):
                    await self._renew()
            except TimeoutError:
                raise LeaseLost("the Lease could not be renewed in time") from None

    async def release(self) -> None:
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_RETRY_SECONDS):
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
