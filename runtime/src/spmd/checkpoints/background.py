"""How a save starts on all hosts, and then goes on beside the training loop."""

from __future__ import annotations

import threading
from collections.abc import Callable

from spmd.peers.group import Peers


def begin_together(prepare: Callable[[], None], step: int, peers: Peers) -> None:
    """The first host prepares the folder. The others wait for it, and fail if it does."""
    raised = None
    if peers.leads:
        try:
            prepare()
        except OSError as error:
            raised = error
    peers.any(f"the start of checkpoint {step}", False, raised)


class Background:
    """Runs `work` at once, on a thread that never keeps a failing process alive."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._run, args=(work,), name="spmd-checkpoint", daemon=True
        )
        self._thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error

    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait(self) -> BaseException | None:
        """Returns what the work raised."""
        self._thread.join()
        return self._error
