"""Reads what `spmdjob doctor` needs, with the caller's own rights. All it makes is the probe."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass
from importlib.metadata import version

from spmdjob.api.base import API_VERSION, Json
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import FIRST_HOST
from spmdjob.api.status import Operator, Status
from spmdjob.api_server import ApiError, core_path
from spmdjob.checkup import install, pools, probe, quota, resources, rights
from spmdjob.checkup.finding import Finding, Result, forbidden, refused
from spmdjob.checkup.rights import Right
from spmdjob.client import jobs
from spmdjob.client.connection import Connection, Refused
from spmdjob.client.jobs import Ref
from spmdjob.errors import ClusterError, Invalid, NotFound, SPMDJobError
from spmdjob.manifest.loading import load_job
from spmdjob.pods import manifests, workloads
from spmdjob.pods.scheduling import Site

# Long enough for a standby to take over from an operator that has just died.
_OPERATOR_SECONDS = 20
_REMOVAL_SECONDS = 5
# A server that keeps failing, as it does behind a broken webhook, is a finding.
_OUTAGE_SECONDS = 5


@dataclass(frozen=True)
class Examination:
    connection: Connection
    namespace: str
    job: SPMDJob | None
    # How long the probe may take. None makes no probe.
    probe_seconds: float | None

    @property
    def _subject(self) -> str:
        return self.job.name if self.job else "a job of one small pod"

    async def run(self, tell: Callable[[Finding], None]) -> None:
        self.connection.outage_seconds = _OUTAGE_SECONDS
        try:
            async with contextlib.aclosing(self._findings()) as findings:
                async for finding in findings:
                    tell(finding)
        except NotFound as error:
            tell(Finding("network", Result.GAP, f"the test job {error}", "Run this command again."))
        except (ClusterError, ApiError) as error:
            fix = "Check the context and your login:\n  kubectl cluster-info"
            tell(Finding("cluster", Result.GAP, str(error), fix))

    async def _findings(self) -> AsyncGenerator[Finding, None]:
        release = await self.connection.request("GET", "/version")
        yield install.kubernetes(self.connection.server, release["gitVersion"])
        installed = await self._get(f"/apis/{API_VERSION}")
        yield install.crd(installed and await self._get(f"/openapi/v3/apis/{API_VERSION}"))
        user, granted = await self._rights()
        for finding in rights.rights(user, self.namespace, granted):
            yield finding
        can_submit = installed is not None and granted.issuperset(rights.FOR_JOBS)
        stand_in = load_job(probe.manifest(self.job, self.probe_seconds or 0), is_stored=True)
        if can_submit:
            yield (tried := await self._try_the_job(self.job or stand_in))
            can_submit = self.job is not None or tried.result is Result.OK

        async with contextlib.AsyncExitStack() as stack:
            made, operator = None, None
            why = "--no-probe leaves out" if self.probe_seconds is None else "a gap above rules out"
            skipped = f"it takes a test job, which {why}"
            if self.probe_seconds is None or not can_submit:
                yield Finding("operator", Result.UNCHECKED, skipped)
            else:
                try:
                    made = await stack.enter_async_context(self._submitted(stand_in))
                except SPMDJobError as error:
                    yield refused("operator", f"no test job can be made: {error}", self.namespace)
            if made:
                seconds = min(_OPERATOR_SECONDS, self.probe_seconds or 0)
                status = await self._follow(made, seconds, until=bool)
                operator = status.operator if status else None
                yield install.operator(status, self.namespace, version("spmdjob"), seconds)
            # Before the probe runs, and takes its own share of the quota.
            async for finding in self._room(stand_in, operator, rights.TO_TRY_A_POD in granted):
                yield finding
            if made and operator:
                yield await self._run_the_probe(made, operator.image, self.probe_seconds or 0)
            else:
                yield Finding("network", Result.UNCHECKED, skipped)

    async def _get(self, path: str) -> Json | None:
        return await self.connection.persist(lambda: self.connection.api.get(path))

    async def _rights(self) -> tuple[str, set[Right]]:
        async def review(group: str, kind: str, body: Json) -> Json:
            path = f"/apis/{group}.k8s.io/v1/{kind.lower()}s"
            body = {"apiVersion": f"{group}.k8s.io/v1", "kind": kind} | body
            return dict((await self.connection.request("POST", path, body))["status"])

        async def may(right: Right) -> bool:
            spec = {"resourceAttributes": right._asdict() | {"namespace": self.namespace}}
            answer = await review("authorization", "SelfSubjectAccessReview", {"spec": spec})
            return bool(answer["allowed"])

        caller = await review("authentication", "SelfSubjectReview", {})
        return caller["userInfo"]["username"], {r for r in rights.ASKED if await may(r)}

    async def _try_the_job(self, job: SPMDJob) -> Finding:
        try:
            await jobs.rehearse(self.connection, Ref(self.namespace, job.name), job)
        except SPMDJobError as error:
            return refused("job", str(error), self.namespace)
        return Finding("job", Result.OK, f"the cluster would take {self._subject}")

    async def _room(
        self, stand_in: SPMDJob, operator: Operator | None, may_try_a_pod: bool
    ) -> AsyncIterator[Finding]:
        site = Site(operator.image, pool_label=operator.pool_label) if operator else None
        job = self.job or stand_in
        pod = manifests.pod(job, FIRST_HOST, site or Site(job.spec.image))
        if self.job and may_try_a_pod:
            finding, pod = await self._try_the_pod(pod)
            yield finding
        elif self.job:
            yield forbidden("pod", "create pods, even in a dry run")
        try:
            nodes, _ = await self.connection.read_all("/api/v1/nodes", {})
        except Refused:
            yield forbidden("nodes", "list nodes")
        else:
            label = (site or Site).pool_label
            yield pools.pools(job, pod["spec"], nodes, label) if self.job else pools.overview(nodes)
        try:
            path = core_path(self.namespace, "resourcequotas")
            stored, _ = await self.connection.read_all(path, {})
        except Refused:
            yield forbidden("quota", "list resourcequotas")
        else:
            ranges: list[Json] = []
            with contextlib.suppress(Refused):
                ranges, _ = await self.connection.read_all(
                    core_path(self.namespace, "limitranges"), {}
                )
            admitted = resources.with_defaults(pod["spec"], ranges)
            for finding in quota.quotas(stored, job.spec.shape, admitted, self._subject):
                yield finding
        if queue := workloads.queue_name(job):
            path = f"/apis/{workloads.API_VERSION}/namespaces/{self.namespace}/localqueues/{queue}"
            try:
                yield quota.local_queue(queue, self.namespace, await self._get(path))
            except Refused:
                yield forbidden("quota", "get localqueues")

    async def _try_the_pod(self, pod: Json) -> tuple[Finding, Json]:
        """With the pod as admission would leave it, such as with a LimitRange's defaults."""
        metadata = {key: pod["metadata"][key] for key in ("labels", "annotations")}
        body = pod | {"metadata": metadata | {"generateName": pod["metadata"]["name"]}}
        path, query = core_path(self.namespace, "pods"), {"fieldValidation": "Strict"}
        try:
            pod = await self.connection.api.request(
                "POST", path, body, query=query | {"dryRun": "All"}
            )
        except ApiError as error:
            if error.transient:
                raise
            return refused("pod", f"its pods would be refused: {error}", self.namespace), pod
        return Finding("pod", Result.OK, "the cluster would take its pods"), pod

    @contextlib.asynccontextmanager
    async def _submitted(self, job: SPMDJob) -> AsyncIterator[SPMDJob]:
        made = await jobs.submit(self.connection, Ref(self.namespace, job.name), job, [])
        try:
            yield made
        finally:
            try:
                async with asyncio.timeout(_REMOVAL_SECONDS):
                    await jobs.delete(self.connection, Ref.to(made))
            except (SPMDJobError, TimeoutError):
                command = f"spmdjob delete {made.name} -n {self.namespace} --ignore-not-found"
                self.connection.remark(f"the test job may be left; to remove it: {command}")

    async def _run_the_probe(self, job: SPMDJob, image: str, seconds: float) -> Finding:
        try:
            await jobs.patch(self.connection, job, {"image": image, "suspend": False})
        except (Invalid, Refused) as error:
            return refused("network", f"the test job cannot start: {error}", self.namespace)
        verdict = functools.partial(probe.verdict, namespace=self.namespace)
        status = await self._follow(job, seconds, until=verdict) or Status()
        return verdict(status) or probe.overdue(status, seconds)

    async def _follow(
        self, job: SPMDJob, seconds: float, until: Callable[[Status], object]
    ) -> Status | None:
        """The last status seen in that time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                async for latest in jobs.watch(self.connection, Ref.to(job)):
                    job = latest
                    if job.status and until(job.status):
                        break
        return job.status
