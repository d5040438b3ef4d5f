"""The Lease, while the operator's own loop is held. A small server plays the API server."""

import asyncio
import contextlib
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from kubernetes.aio.client.configuration import Configuration

from spmdjob.api_server import Api
from spmdjob.cluster import lease


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps(self.server.stored).encode()
        self.send_response(self.server.code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_PUT(self):
        self.server.stored = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.holders.put(self.server.stored["spec"]["holderIdentity"])
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(lease, "_RETRY_SECONDS", 0.05)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.stored, server.code = {"metadata": {"resourceVersion": "1"}}, 200
        server.holders, server.losses = queue.Queue(), queue.Queue()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def while_leading(server, hold_the_loop):
    async def lead():
        api = Api(Configuration(host=f"http://127.0.0.1:{server.server_port}"))
        async with contextlib.aclosing(lease.Lease(api, "system", "lease", "us")) as held:
            await held.acquire()
            held.keep(on_loss=server.losses.put)
            try:
                return hold_the_loop()
            finally:
                await held.release()

    return asyncio.run(lead())


def test_it_is_renewed_while_a_job_holds_the_loop(server):
    holders = while_leading(server, lambda: [server.holders.get(timeout=60) for _ in range(4)])
    assert (holders, server.losses.qsize()) == (["us"] * 4, 0)


def test_its_loss_is_acted_on_while_a_job_holds_the_loop(server, monkeypatch):
    def cut_off():
        monkeypatch.setattr(lease, "_RENEW_WITHIN_SECONDS", 0.2)
        server.code = 503
        return server.losses.get(timeout=60)

    assert str(while_leading(server, cut_off)) == "the Lease could not be renewed in time"
