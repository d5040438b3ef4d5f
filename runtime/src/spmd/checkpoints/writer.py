"""How a save starts on all hosts, goes on beside the training loop, and fails on all of them."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from spmd.checkpoints.folder import StepFolder
from spmd.checkpoints.lock import FolderLock, own_mark
from spmd.checkpoints.reading import causes
from spmd.errors import PeerError
from spmd.peers.group import Peers
from spmd.threads import started

_log = logging.getLogger("spmd")

# After an exception, a save under way gets this long. It never ends if a peer has died.
_LAST_CHANCE_SECONDS = 10.0


class Team(Protocol):
    """What a framework's save may do together with the other hosts, in the background."""

    def meet(self) -> None:
        """Returns once all have called it, and raises if one of them has failed."""

    def before_commit(self) -> None:
        """The first host calls it. It raises if another job has taken the folder meanwhile."""

    def give_up(self, error: BaseException) -> None:
        """Tells the script at once, for a save that cannot raise before the others have written."""


# It does what cannot wait, and returns the rest, which commits the step.
Save = Callable[[Team], Callable[[], None]]


class Writer:
    """All that changes the folder. All hosts make the same calls, and the first holds the lock."""

    def __init__(self, folder: StepFolder, peers: Peers, latest: int | None) -> None:
        self._folder, self._peers = folder, peers
        # The step that the run resumed from, or has since saved or begun to.
        self.saved = latest
        self._saved_before = self._latest_seen = latest
        self._background = peers.branch()
        self._lock = FolderLock(folder, own_mark(os.environ))
        self._is_saving = self._has_lock = False
        self._damaged: list[int] = []
        self._step = 0
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def newest(self) -> int | None:
        """The step to restore. Until this job has the folder, another may save and remove steps."""
        self.wait()
        if not self._is_saving:
            self.saved = self._latest_seen = self._first_host_does(
                "the latest checkpoint", self._folder.latest_step
            )
        return self.saved

    def resume_from(self, step: int | None, damaged: list[int]) -> None:
        """Damaged steps are set aside once this job has the folder. A reader changes nothing."""
        self.saved, self._damaged = step, damaged

    def take_folder(self) -> None:
        self._first_host_does("the checkpoint folder's lock", self._take_folder)
        self._is_saving = True

    def start(self, step: int, save: Save) -> None:
        def begin() -> None:
            self._take_folder()
            self._folder.begin(step, self.saved)

        self._step = step
        self._first_host_does(f"the start of checkpoint {step}", begin)
        try:
            rest = save(self)
        except Exception as error:
            raise self._explained(error) from error
        self._saved_before, self.saved = self.saved, step
        self._thread = started("spmd-checkpoint", lambda: self._run(rest))

    def meet(self) -> None:
        self._background.any(self._topic, False)

    def before_commit(self) -> None:
        self._lock.renew()

    def give_up(self, error: BaseException) -> None:
        if self._error is None:
            self._error = self._explained(error)
            if self._error is not error:  # The script may not be back for a long time.
                _log.error("%s", self._error)

    def raise_if_failed(self) -> None:
        """It never waits, so it can be called at every step."""
        self._lock.raise_if_lost()
        if self._error is not None:
            error = self._error
            # Several hosts hear of it at different calls, and cannot go on together.
            if len(self._peers.members) == 1:
                self._join()
                self._error, self.saved = None, self._saved_before
            raise error

    def wait(self) -> None:
        self._join(unless=lambda: self._error is not None)
        self.raise_if_failed()

    def close(self) -> None:
        """It needs no other host, so it may follow an exception."""
        deadline = time.monotonic() + _LAST_CHANCE_SECONDS
        self._join(unless=lambda: time.monotonic() > deadline)
        if self._thread is not None:
            self._lock.abandon()
        elif self._has_lock:
            self._lock.release()

    @property
    def _topic(self) -> str:
        return f"the commit of checkpoint {self._step}"

    def _join(self, unless: Callable[[], bool] = lambda: False) -> None:
        while self._thread is not None and not unless():
            self._thread.join(0.05)
            if not self._thread.is_alive():
                self._thread = None

    def _first_host_does(self, topic: str, work: Callable[[], Any]) -> Any:
        result = raised = None
        if self._peers.leads:
            try:
                result = work()
            except Exception as error:
                raised = error
        return self._peers.settle(topic, result, lambda posts: next(iter(posts.values())), raised)

    def _take_folder(self) -> None:
        if self._has_lock:
            self._lock.renew()
        else:
            self._lock.take()
            self._has_lock = True
            self._require_unchanged()
        while self._damaged:
            if self._folder.looks_ours(step := self._damaged[-1]):
                place = self._folder.set_aside(step)
                _log.warning("moved the damaged checkpoint of step %d to %s", step, place)
            self._damaged.pop()

    def _require_unchanged(self) -> None:
        latest = self._folder.latest_step()
        if latest != self._latest_seen:
            self._lock.release()
            self._lock, self._has_lock = FolderLock(self._folder, own_mark(os.environ)), False
            raise RuntimeError(
                f"another job has changed {self._folder.path} since this one opened it: the latest "
                f"step was {self._latest_seen} and is now {latest}; start again to resume from "
                "there, or give each job a checkpoint folder of its own"
            )

    def _run(self, rest: Callable[[], None]) -> None:
        try:
            rest()
            if self._peers.leads:
                self._folder.finish(self._step)
            self.meet()
        except BaseException as error:
            self.give_up(error)
            if not isinstance(error, PeerError):
                # The others are on their way to this round, whichever it is.
                with suppress(Exception):
                    self._background.any(self._topic, False, self._error)

    def _explained(self, error: BaseException) -> BaseException:
        if isinstance(error, PeerError):
            return error
        # A library's own words may hide the system's, such as "No space left on device".
        cause = next((cause for cause in causes(error) if isinstance(cause, OSError)), error)
        explained = OSError(
            f"{self._peers.host} could not write {self._folder.place(self._step)}: {cause}"
        )
        explained.__cause__ = error
        return explained
