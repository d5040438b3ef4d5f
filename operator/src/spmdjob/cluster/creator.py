"""Creates one job's pods, and first the objects that they need."""

import functools
import time
from collections.abc import Collection, Mapping, Sequence

from spmdjob.api.base import Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.api.template import TemplateError
from spmdjob.api_server import Api, ApiError, core_path
from spmdjob.cluster.batches import Batches
from spmdjob.decide.world import Refusal
from spmdjob.pods import manifests, names
from spmdjob.pods.scheduling import Site
from spmdjob.pods.template import overlay

_RETRY_SECONDS = 3
# How long a created pod may take to reach the operator's copy before it is created again.
_ARRIVAL_SECONDS = 10


class _Refused(Exception):
    def __init__(self, message: str, *, permanent: bool = False) -> None:
        self.refusal = Refusal(message, permanent, over_quota="exceeded quota" in message)


class Creator:
    def __init__(self, api: Api, batches: Batches, site: Site, secret: str) -> None:
        self._api, self._batches, self._site, self._secret = api, batches, site, secret
        self._ensured: set[tuple[int, int | None]] = set()
        self._awaited: dict[HostId, float] = {}
        self._retry_at = 0.0
        self.refusal: Refusal | None = None

    @property
    def awaited(self) -> Collection[HostId]:
        return frozenset(self._awaited)

    @property
    def cooling_off(self) -> bool:
        return time.monotonic() < self._retry_at

    def saw(self, hosts: Collection[HostId], job: SPMDJob) -> None:
        now = time.monotonic()
        self._awaited = {h: t for h, t in self._awaited.items() if h not in hosts and t > now}
        if len(hosts) == job.spec.shape.hosts or job.spec.suspend:
            self.refusal = None

    async def create(
        self, job: SPMDJob, hosts: Sequence[HostId], pools: Mapping[int, str], granted: list[Json]
    ) -> None:
        """`granted` holds Kueue's additions to each pod."""

        async def create_pod(host: HostId) -> None:
            try:
                pod = manifests.pod(job, host, self._site, pools.get(host.slice))
            except TemplateError as error:
                raise _Refused(str(error), permanent=True) from error
            await self._create(job, functools.reduce(overlay, granted, pod), check_owner=True)
            self._awaited[host] = time.monotonic() + _ARRIVAL_SECONDS

        attempt = job.status.attempt if job.status else 0
        try:
            if (attempt, None) not in self._ensured:
                await self._ensure(job, attempt, None)
            slices = sorted({h.slice for h in hosts if (attempt, h.slice) not in self._ensured})
            await self._batches.for_each(slices, functools.partial(self._ensure, job, attempt))
            await self._batches.for_each(hosts, create_pod)
        except _Refused as refused:
            self.refusal, self._retry_at = refused.refusal, time.monotonic() + _RETRY_SECONDS
        else:
            self.refusal = None

    async def _ensure(self, job: SPMDJob, attempt: int, slice_id: int | None) -> None:
        """The job's own objects, or a slice's. Once an attempt, in case one has been deleted."""
        if slice_id is None:
            self._ensured.clear()
            await self._create(job, manifests.service(job), check_owner=True)
            await self._create(job, manifests.secret(job, self._secret))
        else:
            for manifest in manifests.slice_objects(job, slice_id):
                await self._create(job, manifest)
        self._ensured.add((attempt, slice_id))

    async def _create(self, job: SPMDJob, manifest: Json, *, check_owner: bool = False) -> None:
        kind, name = manifest["kind"], manifest["metadata"]["name"]
        path = core_path(job.metadata.namespace or "", f"{kind.lower()}s")
        try:
            # Strict, or the server would drop a misspelt field of the template in silence.
            await self._api.send("POST", path, manifest, query={"fieldValidation": "Strict"})
        except ApiError as error:
            if error.transient:
                raise
            if error.status != 409:
                invalid = error.status == 422 or "cannot be handled as" in str(error)
                raise _Refused(f"{kind} {name} was refused: {error}", permanent=invalid) from error
            if check_owner and not await self._is_ours(job, f"{path}/{name}"):
                raise _Refused(
                    f"a {kind} named {name} exists that is not this job's; waiting for it to go. "
                    "Delete it, or give the job another name"
                ) from error

    async def _is_ours(self, job: SPMDJob, path: str) -> bool:
        existing = await self._api.get(path) or {"metadata": {}}
        labels = existing["metadata"].get("labels", {})
        return bool(labels.get(names.JOB_UID_LABEL) == job.metadata.uid)
