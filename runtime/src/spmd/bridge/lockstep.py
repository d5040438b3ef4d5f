"""Lets a program run only when every host is about to run that same one.

Hosts meet in the key-value store of JAX's coordinator. Programs are counted in turns. For each, a
host leaves the program's fingerprint, and looks at the others'. Only if they differ, or some are
late, does anyone ask a script where it is.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

from spmd.bridge import verdicts
from spmd.bridge.verdicts import RUNS, Stand
from spmd.bridge.whereabouts import BUSY, ENDED, Whereabouts
from spmd.errors import PeerError

LOOK_SECONDS = 1.0
# A host that is merely slow to leave a meeting has left it by then.
_LOOKS_UNTIL_STUCK = 5
_LINGER_SECONDS = 30


class Diverged(Exception):
    pass


@contextlib.contextmanager
def _reaching_the_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # The supervisor knows a failure that only follows another host's by the last words.
        raise PeerError("the first host has ended (remote process exited)") from error


class Lockstep:
    def __init__(
        self, store: Any, host: int, names: list[str], locate: Callable[[], Whereabouts]
    ) -> None:
        self._store, self._host, self._names, self._locate = store, host, names, locate
        self._turn = 0
        self._seen: list[Whereabouts] = []
        self._verdict: str | None = None
        self._has_warned = False

    @_reaching_the_store()
    def agree(self, program: str, copies: dict[str, int]) -> None:
        """Returns once all hosts have come with this program. Raises Diverged if they never can."""
        self._withdraw()
        if self._verdict is None:
            self._put(f"turn/{self._turn}", [program, copies])
            self._verdict = self._await_all(program)
        if self._verdict is not None:
            raise Diverged(self._verdict)
        # Every host has come to this turn, so none still reads the last one.
        for kind in ("turn", "stand"):
            self._store.key_value_delete(f"{kind}/{self._turn - 1}/{self._host}")
        self._turn += 1

    @_reaching_the_store()
    def idle(self) -> None:
        """The script has asked for nothing for a while. Others may be waiting for it."""
        if not self._read(f"turn/{self._turn}"):
            return
        now = self._locate()
        if now.state == BUSY or now not in self._seen:
            self._withdraw()
        if now.state != BUSY:
            self._seen.append(now)
            if now.state == ENDED or len(self._seen) >= _LOOKS_UNTIL_STUCK:
                self._put(f"stand/{self._turn}", Stand(*now))

    @_reaching_the_store()
    def leave(self) -> None:
        """The store ends with the first host's sidecar, so that one waits for the others."""
        if self._verdict is None:
            self._put(f"stand/{self._turn}", Stand(ENDED))
        self._put("left", True)
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._host == 0 and time.monotonic() < deadline:
            if len(self._read("left")) == len(self._names):
                return
            time.sleep(0.02)

    def _await_all(self, program: str) -> str | None:
        began, has_stood = time.monotonic(), False
        while True:
            came = self._read(f"turn/{self._turn}")
            differ = any(theirs != program for theirs, _ in came.values())
            if len(came) == len(self._names) and not differ:
                self._compare([came[host][1] for host in sorted(came)])
                return None
            waited = time.monotonic() - began
            if differ or waited > LOOK_SECONDS:
                if not has_stood:
                    self._put(f"stand/{self._turn}", Stand(RUNS, self._locate().line, program))
                    has_stood = True
                if verdict := self._judge():
                    return verdict
            time.sleep(min(0.0002 + waited / 8, 0.05))

    def _judge(self) -> str | None:
        stands = self._read(f"stand/{self._turn}")
        if len(stands) < len(self._names):
            return None
        return verdicts.divergence([Stand(*stands[host]) for host in sorted(stands)], self._names)

    def _compare(self, copies: list[dict[str, int]]) -> None:
        if self._host or self._has_warned:
            return
        if warning := verdicts.unequal_copies(copies, self._names):
            self._has_warned = True
            line = self._locate().line
            print(f"spmdjob: in the program at {line}, {warning}")

    def _withdraw(self) -> None:
        if self._seen:
            self._seen = []
            self._store.key_value_delete(f"stand/{self._turn}/{self._host}")

    def _put(self, folder: str, value: object) -> None:
        self._store.key_value_set(f"{folder}/{self._host}", json.dumps(value), allow_overwrite=True)

    def _read(self, folder: str) -> dict[int, Any]:
        entries = self._store.key_value_dir_get(f"{folder}/")
        return {int(key.rpartition("/")[2]): json.loads(value) for key, value in entries}
