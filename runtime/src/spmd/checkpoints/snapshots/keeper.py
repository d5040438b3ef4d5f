"""A Checkpointer's snapshots. Whatever goes wrong with them, its stored checkpoints go on."""

from __future__ import annotations

import atexit
import logging
import os
from collections.abc import Mapping
from typing import Any

from spmd.checkpoints.finite import Levels
from spmd.checkpoints.reading import Found
from spmd.checkpoints.snapshots.finding import Finder
from spmd.checkpoints.snapshots.image import Cutter, Unusable
from spmd.checkpoints.snapshots.link import FAILURES, Port
from spmd.checkpoints.snapshots.shelf import Shelf
from spmd.checkpoints.snapshots.taking import Taker, Terms, first_problem
from spmd.loop.steps import DataOrder
from spmd.peers.group import Left, Peers
from spmd_supervisor.joining import addresses

_log = logging.getLogger("spmd")

_DISTRUST = "the job has failed without progress, and a snapshot may hold what made it fail"


class Snapshots:
    """All hosts make the same calls, but for `close`."""

    def __init__(
        self, cutter: Cutter, peers: Peers, folder: str, environ: Mapping[str, str]
    ) -> None:
        self._cutter, self._peers, self._pid = cutter, peers, os.getpid()
        self._shelf: Shelf | None = None
        self._port: Port | None = None
        self._taker: Taker | None = None
        self._finder: Finder | None = None
        self._has_looked = self._has_taken = False
        # Why the last restore had no snapshot, and the newest step that one might have given.
        self._why = ""
        self._newest: int | None = None
        self._excuse = problem = ""
        attempt = environ.get("SPMD_ATTEMPT", "0")
        try:
            self._shelf = shelf = Shelf(environ, folder)
            if len(peers.members) > 1:
                stated = environ.get(addresses.OF_THE_HOST, "")
                self._port = Port(shelf, environ.get("SPMD_COORDINATOR", ""), attempt, stated)
        except FAILURES as error:
            problem = f"{peers.host} cannot keep any: {error}"
        if problem := peers.settle("the start of snapshots", problem, first_problem):
            self._give_up(problem)
            return
        self._excuse = shelf.strangers or ("no host holds a snapshot" if attempt != "0" else "")
        if environ.get("SPMD_DISTRUST_SNAPSHOTS") == "1":
            self._excuse = _DISTRUST
            shelf.free()
        self._taker = Taker(shelf, self._port, peers, environ)
        atexit.register(self.close)
        peers.any(
            "the taker of snapshots", False
        )  # The next aside needs a round after the taker's.

    def look(self, *, wants_one: bool = True) -> None:
        """A restore begins. One that follows a save is the script's own way back, and gets none."""
        self._finder = None
        self._has_looked = True
        if self._shelf is None or self._taker is None:
            return
        if self._has_taken or not wants_one:
            self._taker.settle_down()
            self._why = ""
            return
        self._finder = Finder(self._shelf, self._port, self._peers, self._excuse)
        self._why, self._newest = self._finder.choice.why, self._finder.choice.newest

    def newer_than(self, like: Any, allow_cast: bool, stored: int | None) -> Found | None:
        finder = self._finder
        if finder is None or finder.choice.step is None or self._taker is None:
            return None
        if stored is not None and stored >= finder.choice.step:
            return None
        self._finder = None
        try:
            found = finder.load(self._cutter, like, allow_cast, stored)
        except Unusable as error:
            self._why = str(error)
            return None
        self._taker.safe = found.step
        return found

    def end_restore(self, found: Found | None) -> str:
        """If it has done without them, they go. Returns why it has, if that may cost steps."""
        if found is not None and found.step != found.stored:
            if self._why and self._peers.leads:
                _log.warning("%s. Resuming from the snapshot of step %d", self._why, found.step)
            return self._why
        stored = None if found is None else found.step
        if self._shelf is not None and self._taker is not None:
            self._taker.safe = None
            self._shelf.keep_only(None)
            # No host may send a new copy before its keeper has dropped the old ones.
            self._peers.any("the end of old snapshots", False)
        if stored is not None and self._newest is not None and stored >= self._newest:
            return ""
        if self._why and self._peers.leads and self._shelf is not None:
            start = "Starting over" if stored is None else f"Resuming from checkpoint {stored}"
            _log.warning("no snapshot is used: %s. %s instead", self._why, start)
        return self._why

    def offer(
        self,
        step: int,
        held: Any,
        order: DataOrder | None,
        *,
        is_due: bool,
        excused: Levels | None = None,
        may_count: bool = True,
    ) -> None:
        """The first call makes room even if no snapshot is due, so that a lack shows at once."""
        if self._taker is None or (self._has_taken and not is_due):
            return
        self._has_taken = True
        try:
            self._taker.wait()
            terms = Terms(order, excused, may_count)
            self._taker.take(self._cutter.cut(held), terms, step if is_due else None)
        except Unusable as error:
            self._give_up(str(error))
        except Left:
            # A host is failing. Without this wait for the devices, the loop would hand out steps
            # that never run, and they would be counted as lost.
            self._cutter.cut(held)

    def finish(self, *, is_finite: bool) -> None:
        """A checkpoint holds the last step. If that is finite, the memory that was used can go."""
        if self._taker is not None:
            self._taker.settle_down()
        self.close(free=is_finite and (self._has_looked or self._has_taken))

    def close(self, *, free: bool = False) -> None:
        if os.getpid() != self._pid:
            return
        atexit.unregister(self.close)
        taker, port, shelf = self._taker, self._port, self._shelf
        self._taker = self._port = self._shelf = self._finder = None
        if taker is not None:
            taker.close()
        if port is not None:
            port.close()
        if shelf is not None:
            if free:
                shelf.free()
            shelf.close()

    def _give_up(self, problem: str) -> None:
        self.close(free=True)
        self._why = f"snapshots are off, since {problem}"
        if self._peers.leads:
            _log.warning("%s. A failure will cost the steps since the last checkpoint", self._why)
