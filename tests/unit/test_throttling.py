"""The operator spares a busy API server. Here a small server of the test's own plays one."""

import asyncio
import contextlib
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Listener
from kubernetes.aio.client.configuration import Configuration

from spmdjob.api.job import SPMDJob
from spmdjob.api_server import Api, ApiError
from spmdjob.cluster.controller import Context, Controller
from spmdjob.cluster.jobs import Jobs
from spmdjob.cluster.view import View
from spmdjob.gang.scheduling import Site
from tests.jobs import manifest


class BusyServer:
    """It stores one job, and accepts whatever is created, unless it throttles that method."""

    def __init__(self, throttled, retry_after):
        self.throttled, self._retry_after = throttled, retry_after
        metadata = {"name": "job", "namespace": "team", "uid": "uid", "resourceVersion": "1"}
        self.job = manifest(hosts=40) | {"metadata": metadata}
        self.refused, self.created, self.reads = [], [], 0
        self.on_write = lambda version: None

    def change(self):
        metadata = self.job["metadata"]
        metadata["resourceVersion"] = str(int(metadata["resourceVersion"]) + 1)
        self.on_write(metadata["resourceVersion"])

    async def answer(self, request):
        if request.method == self.throttled:
            self.refused.append(time.monotonic())
            headers = {"Retry-After": self._retry_after}
            return web.Response(status=429, headers=headers, text="Too many requests")
        self.reads += request.method == "GET"
        if request.method == "PUT":
            self.job["status"] = (await request.json())["status"]
            self.change()
        if request.method == "POST":
            self.created.append(request.path.rpartition("/")[2])
        return web.json_response(self.job)


@contextlib.asynccontextmanager
async def busy(throttled, retry_after="0"):
    server, application = BusyServer(throttled, retry_after), web.Application()
    application.router.add_route("*", "/{path:.*}", server.answer)
    async with Listener(application) as listener:
        configuration = Configuration(host=f"http://{listener.host}:{listener.port}")
        async with contextlib.aclosing(Api(configuration)) as api:
            yield server, api


def context(api):
    site = Site("operator")
    return Context(api, View(api, site, [], lambda *job: None), site, b"key", 120)


def controller(server, api):
    job = SPMDJob.from_server(server.job)
    return contextlib.closing(Controller(context(api), job, lambda: None))


@pytest.mark.parametrize(("retry_after", "seconds"), [("2", 2), ("soon", 1)])
def test_a_request_is_sent_again_once_the_server_has_had_its_pause(retry_after, seconds):
    async def scenario():
        async with busy("GET", retry_after) as (server, api):
            reading = asyncio.create_task(api.get("/job"))
            while not server.refused:
                await asyncio.sleep(0.01)
            server.throttled = None
            assert await reading == server.job
            assert time.monotonic() - server.refused[0] >= seconds

    asyncio.run(scenario())


def test_sustained_throttling_only_delays_a_job():
    async def scenario():
        async with busy("POST") as (server, api):
            with controller(server, api) as job:
                for _ in range(10):
                    with pytest.raises(ApiError, match="Too many requests"):
                        await job.reconcile()
                    status = server.job["status"]
                    assert (status["phase"], status["reason"]) == ("Pending", "CreatingPods")
                server.throttled = None
                await job.reconcile()
            assert (server.created.count("pods"), server.created.count("events")) == (40, 0)

    asyncio.run(scenario())


def test_a_throttled_status_is_decided_afresh_and_nothing_is_done_without_it():
    async def scenario():
        async with busy("PUT", "1") as (server, api):
            with controller(server, api) as job, pytest.raises(ApiError):
                await job.reconcile()
            assert (len(server.refused), server.created) == (1, [])
            assert time.monotonic() - server.refused[0] >= 1

    asyncio.run(scenario())


def test_a_job_is_read_again_for_others_changes_but_not_for_the_echo_of_our_own():
    async def scenario():
        async with busy(None) as (server, api):
            server.job["spec"]["suspend"] = True
            jobs = Jobs(context(api), [])
            # Each time before the write is answered.
            server.on_write = lambda version: jobs.watched("team", "job", version)
            jobs.watched("team", "job", "1")
            while "status" not in server.job:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.1)
            assert server.reads == 1
            server.job["spec"]["suspend"] = False
            server.change()
            while server.created.count("pods") < 40:
                await asyncio.sleep(0.01)
            await jobs.close()

    asyncio.run(scenario())
