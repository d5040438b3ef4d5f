"""The network between one client and the API server, which a test can cut."""

import asyncio
import threading

from kubernetes.aio.client.configuration import Configuration

from spmdjob.api_server import Api
from tests.apiserver.server import relay


class Line:
    """A port on loopback. It has a thread of its own, so it works while a test's loop is held."""

    def __init__(self, socket_file):
        self._socket_file, self._is_cut, self._writers = socket_file, False, set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._listener = self._aside(asyncio.start_server(self._connect, "127.0.0.1", 0))
        self.port = self._listener.sockets[0].getsockname()[1]

    def api(self, user, on_response=None):
        configuration = Configuration(
            host=f"https://127.0.0.1:{self.port}", api_key={"BearerToken": f"Bearer {user}"}
        )
        configuration.verify_ssl = False
        return Api(configuration, on_response=on_response)

    def cut(self):
        self._is_cut = True
        self._aside(self._drop_all())

    def mend(self):
        self._is_cut = False

    def close(self):
        self._loop.call_soon_threadsafe(self._listener.close)
        self.cut()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _aside(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _connect(self, reader, writer):
        self._writers.add(writer)
        try:
            if not self._is_cut:
                await relay((reader, writer), await asyncio.open_unix_connection(self._socket_file))
        finally:
            writer.close()
            self._writers.discard(writer)

    async def _drop_all(self):
        while self._writers:
            for writer in self._writers:
                writer.transport.abort()
            await asyncio.sleep(0.01)
