"""Tries the network between hosts. A listener says a word, so no other machine can pass for it."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Sequence

from spmd_supervisor.joining.addresses import listen_everywhere

REACHED, REFUSED, STRANGER, SILENT = "reached", "refused", "stranger", "silent"
ANY_PORT = 0
_DIAL_SECONDS = 3


class Listeners:
    def __init__(self, ports: Sequence[int], word: str) -> None:
        self._word, self._listeners = word.encode(), []
        # The real port for each that was asked for, and why there is none for the rest.
        self.ports: list[tuple[int, int]] = []
        self.taken: list[tuple[int, str]] = []
        for port in ports:
            try:
                listener = listen_everywhere(port, backlog=1024)
            except OSError as error:
                self.taken.append((port, str(error.strerror).partition(" (")[0]))
                continue
            self._listeners.append(listener)
            self.ports.append((port, listener.getsockname()[1]))
            threading.Thread(target=self._answer, args=(listener,), daemon=True).start()

    def close(self) -> None:
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _answer(self, listener: socket.socket) -> None:
        # They are closed last here, so that it is the caller's port that lingers.
        with contextlib.suppress(OSError), contextlib.ExitStack() as calls:
            while True:
                call = calls.enter_context(listener.accept()[0])
                with contextlib.suppress(OSError):
                    call.sendall(self._word)


def try_all(targets: Sequence[tuple[str, int, str]]) -> list[str]:
    """Each is an address, a port and the word to expect, if any."""
    outcomes = [SILENT] * len(targets)

    def dial(index: int) -> None:
        outcomes[index] = _try(*targets[index])

    threads = [threading.Thread(target=dial, args=(index,)) for index in range(len(targets))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return outcomes


def _try(address: str, port: int, word: str) -> str:
    try:
        with socket.create_connection((address, port), _DIAL_SECONDS) as call:
            heard = call.recv(len(word)) if word else b""
    except ConnectionRefusedError:
        return REFUSED
    except (OSError, UnicodeError):
        return SILENT
    return REACHED if heard == word.encode() else STRANGER
