"""Creating pods, against a bare request loop and the Job controller. No pod is scheduled."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from benchmarks.scale.client import Client, each
from benchmarks.scale.process import running_operator, token
from benchmarks.scale.scene import job_manifest, own_namespace
from benchmarks.scale.table import row
from spmdjob.api.base import API_VERSION, PLURAL, Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.pods import manifests
from spmdjob.pods.scheduling import Site
from tests.testcluster.commands import flags
from tests.testcluster.layout import LOGS, kubeconfig

PODS = 1024
RUNS = 3
_SITE = Site("operator")


async def measure(client: Client) -> None:
    ours, bare = [], []
    for _ in range(RUNS):
        ours.append(await _by_the_operator(client))
        bare.append(await _by_a_bare_loop(client))
    throttled, unthrottled = await _by_the_job_controller(client)
    what, seconds = f"Create {PODS:,} pods", statistics.median(ours)
    row(what, seconds, "s", statistics.median(bare), "a bare request loop", "1.5")
    row(what, seconds, "s", unthrottled, "the Job controller at 5,000 requests a second")
    row(what, seconds, "s", throttled, "the Job controller at its default of 20")


async def _timed(
    client: Client, namespace: str, count: int, begin: Callable[[], Awaitable]
) -> float:
    """Until a watch has seen so many new pods."""
    events = await client.watch(f"/api/v1/namespaces/{namespace}/pods", metadata_only=True)
    began = time.monotonic()
    async with asyncio.TaskGroup() as group, contextlib.aclosing(events):
        group.create_task(begin())
        while count:
            count -= (await anext(events))["type"] == "ADDED"
        return time.monotonic() - began


async def _submit(client: Client, namespace: str, jobs: str, job: Json, pods: int) -> float:
    return await _timed(client, namespace, pods, lambda: client.send("POST", jobs, job))


async def _by_the_operator(client: Client) -> float:
    async with own_namespace(client) as namespace, running_operator():
        jobs = f"/apis/{API_VERSION}/namespaces/{namespace}/{PLURAL}"
        await _submit(client, namespace, jobs, job_manifest("warm-up", 1), 1)
        return await _submit(client, namespace, jobs, job_manifest("job", PODS), PODS)


async def _by_a_bare_loop(client: Client) -> float:
    """The same objects, made beforehand, under the same account."""
    job = SPMDJob.from_manifest(job_manifest("job", PODS))
    objects = list(manifests.all_objects(job, _SITE, "secret"))
    async with own_namespace(client) as namespace, contextlib.aclosing(Client(token())) as bare:

        async def create(body: Json) -> None:
            path = f"/api/v1/namespaces/{namespace}/{body['kind'].lower()}s"
            await bare.send("POST", f"{path}?fieldValidation=Strict", body)

        return await _timed(client, namespace, PODS, lambda: each(objects, create))


async def _by_the_job_controller(client: Client) -> tuple[float, float]:
    """Throttled, and not."""
    pod = manifests.pod(SPMDJob.from_manifest(job_manifest("job", PODS)), HostId(0, 1), _SITE)

    async def run(namespace: str, name: str, pods: int) -> float:
        spec = {"completionMode": "Indexed", "completions": pods, "parallelism": pods}
        job = {"metadata": {"name": name}, "spec": spec | {"template": {"spec": pod["spec"]}}}
        jobs = f"/apis/batch/v1/namespaces/{namespace}/jobs"
        return await _submit(client, namespace, jobs, job, pods)

    async with own_namespace(client) as namespace:
        async with _job_controller():
            await run(namespace, "first-warm-up", 1)
            throttled = await run(namespace, "throttled", PODS)
        async with _job_controller(kube_api_qps=5000, kube_api_burst=5000):
            await run(namespace, "second-warm-up", 1)
            unthrottled = await run(namespace, "unthrottled", PODS)
            # Its pods have finalizers, which a throttled controller would take minutes to remove.
            jobs = f"/apis/batch/v1/namespaces/{namespace}/jobs"
            await client.send("DELETE", f"{jobs}?propagationPolicy=Background")
            while await client.names(pods := f"/api/v1/namespaces/{namespace}/pods"):
                await client.delete_all(pods)
    return throttled, unthrottled


@contextlib.asynccontextmanager
async def _job_controller(**settings: int) -> AsyncIterator[None]:
    program = "kube-controller-manager"
    options = flags(
        kubeconfig=kubeconfig(program),
        controllers="job",
        use_service_account_credentials="true",
        leader_elect="false",
        secure_port=0,
        **settings,
    )
    with (LOGS / "measured-job-controller").open("ab") as log:
        process = await asyncio.create_subprocess_exec(
            "setpriv", "--pdeathsig", "KILL", program, *options, stdout=log, stderr=log
        )
    try:
        yield
    finally:
        process.kill()
        await process.wait()
