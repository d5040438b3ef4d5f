"""Finding the pods of a job's hosts."""

from collections.abc import Collection, Iterable

from spmdjob.api.base import Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.api_server import core_path
from spmdjob.client.connection import Connection
from spmdjob.pods import names
from spmdjob.pods.status import Pod, read_pod

# More than this in a selector, and the rest is left to the client.
_SELECTOR_VALUES = 128


def pods_request(job: SPMDJob, hosts: Collection[HostId] = ()) -> tuple[str, dict[str, str]]:
    """The path and query for these hosts' pods, and perhaps a few more. With no hosts, for all."""
    terms = [f"{names.JOB_UID_LABEL}={job.metadata.uid}"]
    if 0 < len(hosts) < job.spec.shape.hosts:
        for label, values in zip(
            (names.SLICE_LABEL, names.HOST_LABEL), map(set, zip(*hosts, strict=True)), strict=True
        ):
            if len(values) <= _SELECTOR_VALUES:
                terms.append(f"{label} in ({','.join(map(str, sorted(values)))})")
    return core_path(job.metadata.namespace or "", "pods"), {"labelSelector": ",".join(terms)}


def as_pods(manifests: Iterable[Json], hosts: Collection[HostId]) -> dict[HostId, Pod]:
    pods = {}
    for manifest in manifests:
        try:
            pod = read_pod(manifest)
        except (KeyError, ValueError):
            continue  # Someone else's, with one of our labels.
        if pod.id in hosts:
            pods[pod.id] = pod
    return pods


async def read_pods(
    connection: Connection, job: SPMDJob, hosts: Collection[HostId]
) -> dict[HostId, Pod]:
    manifests, _ = await connection.read_all(*pods_request(job, hosts))
    return as_pods(manifests, set(hosts))
