"""Pauses that a real API server does not ask for, but a proxy in front of one may."""

import asyncio
import contextlib
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from kubernetes.aio.client.configuration import Configuration

from spmdjob.api_server import Api


@pytest.mark.parametrize(("retry_after", "seconds"), [("2", 2), ("soon", 1)])
def test_a_request_is_sent_again_once_the_server_has_had_its_pause(retry_after, seconds):
    asked = []

    async def answer(request):
        asked.append(time.monotonic())
        if len(asked) > 1:
            return web.json_response({"kind": "SPMDJob"})
        return web.Response(status=429, headers={"Retry-After": retry_after})

    async def read():
        async with RawTestServer(answer) as server:
            configuration = Configuration(host=f"http://{server.host}:{server.port}")
            async with contextlib.aclosing(Api(configuration)) as api:
                return await api.get("/job")

    assert asyncio.run(read()) == {"kind": "SPMDJob"}
    assert asked[1] - asked[0] >= seconds
