"""The job's key-value store, on torch.distributed's TCPStore. The launcher's process 0 hosts it."""

from __future__ import annotations

import atexit
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from spmd.errors import PeerError
from spmd.peers.rendezvous import Rendezvous
from spmd.wording import name_process
from spmd_supervisor.joining import meeting

# For a request once the hosts have met.
_ANSWER_TIME = timedelta(minutes=5)
_LINGER_SECONDS = 30.0
_ERROR, _LEFT = "spmd-failure", "spmd-left"


class JobStore:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous, self._pid = rendezvous, os.getpid()
        # PyTorch's stubs lack some of its methods.
        self.tcp: Any = _connect(rendezvous)
        atexit.register(self._leave)

    def put(self, key: str, value: str) -> None:
        with self._reaching():
            self.tcp.set(key, value)
            # A TCPStore cannot list its keys, so each folder has a list of them.
            self.tcp.append(key.rpartition("/")[0], f"{key}\n")

    def get(self, key: str, seconds: float) -> str | None:
        # The store's own wait logs a warning whenever it runs out, and shuts out other threads.
        began = time.monotonic()
        with self._reaching():
            while not self.tcp.check([key]):
                waited = time.monotonic() - began
                if waited > seconds:
                    self._raise_a_peers_error()
                    return None
                time.sleep(min(0.0001 + waited / 8, 0.05))
            return str(self.tcp.get(key).decode())

    def folder(self, prefix: str) -> dict[str, str]:
        with self._reaching():
            if not (keys := self._keys(prefix)):
                self._raise_a_peers_error()
            values = self.tcp.multi_get(keys) if keys else []
        return {key: value.decode() for key, value in zip(keys, values)}

    def delete(self, prefix: str) -> None:
        with self._reaching():
            for key in [*self._keys(prefix), prefix]:
                self.tcp.delete_key(key)

    def tell_peers(self, error: BaseException) -> None:
        """Without a supervisor, nothing else would end their wait."""
        host = name_process(self._rendezvous.process_id)
        with suppress(dist.DistError):
            self.tcp.compare_set(_ERROR, "", f"{host} failed: {type(error).__name__}: {error}")

    def _raise_a_peers_error(self) -> None:
        if self.tcp.check([_ERROR]):
            raise PeerError(self.tcp.get(_ERROR).decode())

    def _keys(self, prefix: str) -> list[str]:
        return str(self.tcp.get(prefix).decode()).split() if self.tcp.check([prefix]) else []

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except dist.DistNetworkError as error:
            raise PeerError(
                f"the process at {self._rendezvous.coordinator} has ended or cannot be reached"
            ) from error

    def _leave(self) -> None:
        """The store ends with its host, and the others may not have read its last answer yet."""
        if os.getpid() != self._pid:
            return
        deadline = time.monotonic() + _LINGER_SECONDS
        with suppress(dist.DistError):
            self.tcp.add(_LEFT, 1)
            while self._rendezvous.process_id == 0 and time.monotonic() < deadline:
                if self.tcp.add(_LEFT, 0) == self._rendezvous.processes:
                    return
                time.sleep(0.02)


def _connect(rendezvous: Rendezvous) -> dist.TCPStore:
    host, _, port = rendezvous.coordinator.rpartition(":")
    hosts_it, listener = rendezvous.process_id == 0, None
    if hosts_it and rendezvous.is_loopback:
        # Left to itself, the store listens on every interface.
        host, listener = "127.0.0.1", socket.create_server(("127.0.0.1", int(port))).detach()
    seconds = meeting.seconds(os.environ)
    if not hosts_it:
        meeting.await_listener(rendezvous.coordinator)
    try:
        store = dist.TCPStore(
            host.strip("[]"),
            int(port),
            rendezvous.processes,
            is_master=hosts_it,
            timeout=timedelta(seconds=seconds),
            master_listen_fd=listener,
        )
    except dist.DistError as error:
        raise RuntimeError(
            f"the job's {rendezvous.processes} processes did not meet at {rendezvous.coordinator} "
            f"within {seconds} s ({error}); start the same command on every host, and let them "
            f"reach that port. For a host that is slow to start, {meeting.FIX}"
        ) from error
    store.set_timeout(_ANSWER_TIME)
    return store
