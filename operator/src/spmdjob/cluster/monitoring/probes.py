"""The pod's probes, and its metrics on the same port.

kopf's own probe says that all is well while its watch is dead or forbidden.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

PORT = 8080

# What is wrong, if anything. None stands for a part that is well.
Check = Callable[[], Iterable[str | None]]


@contextlib.asynccontextmanager
async def serve_probes(*, ready: Check, live: Check) -> AsyncIterator[None]:
    application = web.Application()
    application.add_routes([web.get("/readyz", _answer(ready)), web.get("/healthz", _answer(live))])
    application.add_routes([web.get("/metrics", make_aiohttp_handler())])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=PORT).start()
        yield
    finally:
        await runner.cleanup()


def _answer(check: Check) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def answer(request: web.Request) -> web.Response:
        problems = "\n".join(filter(None, check()))
        return web.Response(status=503 if problems else 200, text=f"{problems or 'ok'}\n")

    return answer
