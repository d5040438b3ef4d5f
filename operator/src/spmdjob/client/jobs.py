"""Creating, reading, changing and deleting jobs. Any request may be repeated after an outage."""

import asyncio
import contextlib
import re
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass

from pydantic import ValidationError

from spmdjob.access import refusals
from spmdjob.api.base import API_VERSION, GROUP, PLURAL, Json, first_mistake
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Phase, Status
from spmdjob.api_server import ApiError, core_path, job_path
from spmdjob.client.connection import Connection
from spmdjob.client.hosts import pods_request
from spmdjob.errors import AlreadyExists, ClusterError, Invalid, NotFound, SPMDJobError
from spmdjob.manifest.loading import load_job
from spmdjob.pods import manifests

# Tells a job that our own lost request made from someone else's of the same name.
_SUBMISSION = f"{GROUP}/submission"
_UNDO_SECONDS = 5
_NAMESPACE = re.compile("[a-z0-9]([-a-z0-9]*[a-z0-9])?")


@dataclass(frozen=True)
class Ref:
    """With a UID it means that job, and not a later one of the same name."""

    namespace: str
    name: str
    uid: str | None = None

    def __post_init__(self) -> None:
        check_namespace(self.namespace)
        refusals.check_name(self.name)

    @classmethod
    def to(cls, job: SPMDJob) -> "Ref":
        return cls(job.metadata.namespace or "", job.name, job.metadata.uid)

    @property
    def path(self) -> str:
        return job_path(self.namespace, self.name)

    def not_found(self) -> NotFound:
        if self.uid:
            return NotFound(f"{self.name} has been deleted")
        return NotFound(
            f"there is no job {self.name} in the namespace {self.namespace}; "
            "`spmdjob list --all-namespaces` shows them"
        )


def check_namespace(namespace: str) -> str:
    if not _NAMESPACE.fullmatch(namespace):
        raise Invalid(f"{namespace!r} cannot be a namespace: use lower-case letters, digits and -")
    return namespace


async def read(connection: Connection, ref: Ref) -> SPMDJob:
    job = _parse(await _ask(connection, "GET", ref))
    if ref.uid not in (None, job.metadata.uid):
        raise ref.not_found()
    return job


async def read_all(connection: Connection, namespace: str | None) -> list[SPMDJob]:
    path = job_path(check_namespace(namespace)) if namespace else f"/apis/{API_VERSION}/{PLURAL}"
    jobs = []
    for stored in (await connection.read_all(path, {}))[0]:
        try:
            jobs.append(_parse(stored))
        except ClusterError as error:
            connection.remark(str(error))
    return jobs


async def watch(connection: Connection, ref: Ref) -> AsyncIterator[SPMDJob]:
    """The job now, and after each change until it has ended. Raises NotFound if it is deleted."""
    query, version = {"fieldSelector": f"metadata.name={ref.name}"}, None
    async for objects in connection.follow(job_path(ref.namespace), query):
        stored = objects.get(ref.uid) if ref.uid else next(iter(objects.values()), None)
        if stored is None:
            raise ref.not_found()
        if stored["metadata"]["resourceVersion"] != version:
            job = _parse(stored)
            ref, version = Ref.to(job), job.metadata.resource_version
            yield job
            if job.has_ended:
                return


async def submit(connection: Connection, ref: Ref, job: SPMDJob, code: list[bytes]) -> SPMDJob:
    """With code, the job stays suspended until all of it is there, so it never holds a slice that
    it cannot use. The parts belong to the job, and go with it."""
    manifest, token = job.to_json(), secrets.token_hex(4)
    notes = job.metadata.annotations or {}
    manifest["metadata"] |= {
        "namespace": ref.namespace,
        "annotations": notes | {_SUBMISSION: token},
    }
    parts = {f"{job.name}-code-{token}-{index}": part for index, part in enumerate(code)}
    if parts:
        manifest["spec"] |= {"suspend": True, "code": {"secrets": list(parts)}}
    creating = asyncio.create_task(_create(connection, ref, manifest))
    try:
        created = await asyncio.shield(creating)
        for name, part in parts.items():
            await _create_part(connection, manifests.code_part(created, name, part))
        return await patch(connection, created, {"suspend": job.spec.suspend}) if parts else created
    except BaseException:
        # The caller will never hear of this job, so it must not stay.
        with contextlib.suppress(ApiError, SPMDJobError, TimeoutError):
            async with asyncio.timeout(_UNDO_SECONDS):
                await connection.api.request("DELETE", ref.path, _only(await creating))
        raise


async def rehearse(connection: Connection, ref: Ref, job: SPMDJob) -> None:
    """Raises if the cluster would refuse the job for anything but its name."""
    with contextlib.suppress(AlreadyExists):
        await _post(connection, ref, job.to_json(), dryRun="All")


async def suspend(connection: Connection, ref: Ref) -> SPMDJob:
    job = await read(connection, ref)
    return job if job.has_ended else await patch(connection, job, {"suspend": True})


async def resume(connection: Connection, ref: Ref, slices: int | None) -> SPMDJob:
    job = await read(connection, ref)
    refusals.refuse_to_resume_if_ended(job)
    if slices in (None, job.spec.slices):
        return await patch(connection, job, {"suspend": False})
    if not job.spec.suspend:
        raise Invalid(f"{job.name} can be resized only while suspended: spmdjob suspend {job.name}")
    try:
        load_job(job.to_json(), {"slices": slices}, is_stored=True)
    except Invalid as error:
        why = str(error).removeprefix("the manifest: ").removeprefix("spec: ")
        raise Invalid(f"{job.name} cannot have {slices} slices: {why}") from None
    return await patch(connection, job, {"suspend": False, "slices": slices})


async def delete(connection: Connection, ref: Ref) -> SPMDJob:
    job = await read(connection, ref)
    with contextlib.suppress(NotFound):
        await _ask(connection, "DELETE", Ref.to(job), _only(job))
    return job


async def await_no_pods(connection: Connection, job: SPMDJob) -> None:
    async for pods in connection.follow(*pods_request(job)):
        if not pods:
            return


async def await_suspension(connection: Connection, job: SPMDJob) -> SPMDJob:
    """Until its pods are gone, or it has ended or been resumed."""
    async for latest in watch(connection, Ref.to(job)):
        job = latest
        if job.status and job.status.phase is Phase.SUSPENDED:
            await await_no_pods(connection, job)
            break
        if not job.spec.suspend:
            break
    return job


async def _post(connection: Connection, ref: Ref, manifest: Json, **query: str) -> Json:
    path = job_path(ref.namespace)
    try:
        return await connection.request("POST", path, manifest, fieldValidation="Strict", **query)
    except ApiError as error:
        kind = AlreadyExists if error.status == 409 else Invalid
        raise kind(f"the cluster refuses the job: {error}") from None


async def _create(connection: Connection, ref: Ref, manifest: Json) -> SPMDJob:
    with contextlib.suppress(AlreadyExists):
        return _parse(await _post(connection, ref, manifest))
    existing = await read(connection, ref)
    notes = existing.metadata.annotations or {}
    if notes.get(_SUBMISSION) == manifest["metadata"]["annotations"][_SUBMISSION]:
        return existing
    phase = (existing.status or Status()).phase
    verb = refusals.verb_to_go_on(phase)
    raise AlreadyExists(
        f"there is already a job {ref.name} in the namespace {ref.namespace} ({phase}).\n"
        f"  To go on with it:   spmdjob {verb} {ref.name} -n {ref.namespace}\n"
        "  To start afresh:    add --replace, which deletes it\n"
        "  To run beside it:   add --set metadata.name=NAME, or use metadata.generateName"
    )


async def _create_part(connection: Connection, secret: Json) -> None:
    try:
        await connection.request(
            "POST", core_path(secret["metadata"]["namespace"], "secrets"), secret
        )
    except ApiError as error:
        if error.status != 409:
            raise ClusterError(f"cannot send the code: {error}") from None


async def patch(connection: Connection, job: SPMDJob, spec: Json) -> SPMDJob:
    change = {"metadata": {"uid": job.metadata.uid}, "spec": spec}
    return _parse(await _ask(connection, "PATCH", Ref.to(job), change))


async def _ask(connection: Connection, method: str, ref: Ref, body: Json | None = None) -> Json:
    try:
        return await connection.request(method, ref.path, body)
    except ApiError as error:
        # Our only precondition is the UID.
        if error.status in (404, 409) or "metadata.uid" in str(error):
            raise ref.not_found() from None
        raise Invalid(f"the cluster refuses the change: {error}") from None


def _only(job: SPMDJob) -> Json:
    return {"preconditions": {"uid": job.metadata.uid}}


def _parse(stored: Json) -> SPMDJob:
    try:
        return SPMDJob.from_server(stored)
    except ValidationError as error:
        raise ClusterError(
            f"cannot read the job {stored['metadata']['name']}, "
            f"{first_mistake(error)}; is the cluster's spmdjob newer?"
        ) from None
