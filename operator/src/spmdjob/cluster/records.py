"""A job's record on the API server: the SPMDJob, its status and its events."""

import logging
import time
from collections.abc import Mapping
from importlib.metadata import version

from pydantic import ValidationError

from spmdjob.api.base import API_VERSION, KIND, Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.status import Operator, Phase, Recovery, Status, format_time
from spmdjob.api_server import Api, ApiError, core_path, job_path
from spmdjob.cluster.monitoring import logs, metrics
from spmdjob.control.backend import Outdated
from spmdjob.decide.edits import OPERATOR_ERROR, in_phase, with_error, with_phase_conditions
from spmdjob.decide.events import Event
from spmdjob.decide.stages.waiting import INVALID_SPEC
from spmdjob.pods.dns import NAMES_PER_SERVICE
from spmdjob.pods.scheduling import Site

_log = logging.getLogger(__name__)
_EVENT_CHARACTERS = 1024
_VERSION = version("spmdjob")


async def read(api: Api, namespace: str, name: str) -> SPMDJob | None:
    """None for a job that has gone, or that this release cannot read."""
    stored = await api.get(job_path(namespace, name))
    if stored is None or "deletionTimestamp" in stored["metadata"]:
        metrics.forget_job(namespace, name)
        return None
    try:
        job = SPMDJob.from_server(stored)
    except ValidationError as error:
        metrics.saw_unreadable_job(namespace, name)
        fields = logs.about_name(namespace, name, "Unreadable")
        if "status" not in stored:
            await _refuse(api, stored, error)
        else:
            message = f"this operator cannot read the job, and leaves it alone: {_first(error)}"
            await _post(api, stored["metadata"], Event("Unreadable", message, True), fields)
        _log.warning("the job is left alone, since it cannot be read: %s", error, extra=fields)
        return None
    metrics.saw_job(job)
    return job


async def store_status(api: Api, job: SPMDJob, status: Status, site: Site) -> SPMDJob:
    signature = Operator(version=_VERSION, image=site.image, pool_label=site.pool_label)
    status = status.model_copy(update={"operator": signature})
    return SPMDJob.from_server(await _put_status(api, job.metadata.to_json(), status))


async def _refuse(api: Api, stored: Json, error: ValidationError) -> None:
    """For a new job that the API server has let through, as it may under an older CRD."""
    status = Status(observed_generation=stored["metadata"]["generation"])
    status = in_phase(status, Phase.FAILED, INVALID_SPEC, _first(error))
    await _put_status(api, stored["metadata"], with_phase_conditions(status, time.time()))


def _first(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"


async def report_error(api: Api, namespace: str, name: str, error: str) -> None:
    """Shows why a pass failed. It takes no decision, since deciding may be what fails."""
    if (job := await read(api, namespace, name)) is None:
        return
    before = job.status or Status(recovery=Recovery(names_per_service=NAMES_PER_SERVICE))
    after = with_error(before, error, time.time())
    shown = after.condition(OPERATOR_ERROR)
    if shown and shown != before.condition(OPERATOR_ERROR):
        # The event first: the write may be the very thing that is refused.
        await announce(api, job, Event(OPERATOR_ERROR, shown.message, warning=True))
        await _put_status(api, job.metadata.to_json(), after)


async def confirm_unchanged(api: Api, job: SPMDJob) -> None:
    """With no write to prove it, check that the job decided on is still the job."""
    stored = await api.get(_path(job))
    if not stored or stored["metadata"]["resourceVersion"] != job.metadata.resource_version:
        raise Outdated


async def delete(api: Api, job: SPMDJob) -> None:
    same = {"uid": job.metadata.uid, "resourceVersion": job.metadata.resource_version}
    await _conditionally(api, "DELETE", _path(job), {"preconditions": same})


async def announce(api: Api, job: SPMDJob, event: Event) -> None:
    fields = logs.about(job, event.reason)
    _log.info("%s", event.message, extra=fields)
    if event.is_stored:
        await _post(api, job.metadata.to_json(), event, fields)


async def _post(api: Api, metadata: Json, event: Event, fields: Mapping[str, object]) -> None:
    now = format_time(int(time.time()))
    subject = {key: metadata[key] for key in ("namespace", "name", "uid")}
    body = {
        "metadata": {"generateName": f"{metadata['name']}-"},
        "involvedObject": {"apiVersion": API_VERSION, "kind": KIND, **subject},
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": event.message[:_EVENT_CHARACTERS],
        "source": {"component": "spmdjob"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await api.request("POST", core_path(metadata["namespace"], "events"), body)
    except ApiError as error:
        _log.warning("an event was lost: %s", error, extra=fields)


def _path(job: SPMDJob) -> str:
    return job_path(job.metadata.namespace or "", job.name)


async def _put_status(api: Api, metadata: Json, status: Status) -> Json:
    # The resourceVersion makes this conditional: of two deciders, only one gets to act.
    body = {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {key: metadata[key] for key in ("name", "resourceVersion")},
        "status": status.to_json(),
    }
    path = job_path(metadata["namespace"], metadata["name"])
    return await _conditionally(api, "PUT", f"{path}/status", body)


async def _conditionally(api: Api, method: str, path: str, body: Json) -> Json:
    try:
        # Once: by the time that a busy server is ready, the decision and its deadlines are stale.
        return await api.request(method, path, body, tries=1)
    except ApiError as error:
        if error.status in (404, 409):
            raise Outdated from error
        raise
