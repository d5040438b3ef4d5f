"""One process's dealings with the other islands.

All hosts of all live islands make the same calls of `start`, `result`, `share`, `agree` and
`after_step`, in the same order, on one thread.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from spmd.errors import DisagreementError
from spmd.islands.ballot import PUT_OFF, Verdict
from spmd.islands.captain import PATIENCE_SECONDS
from spmd.islands.cargo import Cargo
from spmd.islands.hand import Task
from spmd.islands.handover import Place, send_gift
from spmd.islands.parcels import Parcel, send_parcel
from spmd.islands.parts import Gift, Give, Handover, Mean, Part
from spmd.islands.recycling import release
from spmd.islands.seats import Seat
from spmd.islands.station import Station
from spmd.peers.group import require_same

_LOOK_SECONDS = 0.05


class Round:
    def __init__(self, task: Task, collect: Callable[[Task], Verdict]) -> None:
        self._task, self._collect = task, collect

    def result(self) -> Mean:
        """Waits for the mean, which has the same bits on every island. It may be called again.

        It raises DisagreementError on every host if they differ in tree, shape, dtype, sharding or
        round, and PeerError if this island is off the roster or another has finished.
        """
        verdict = self._collect(self._task)
        return Mean(self._task.arrays, verdict["weight"], tuple(verdict["live"]))


class OwnRound(NamedTuple):
    """That of an island that is by itself."""

    mean: Mean

    def result(self) -> Mean:
        return self.mean


class Islands:
    def __init__(self, environ: Mapping[str, str], rank: int, processes: int) -> None:
        self._station, self._rank = Station(environ, rank, processes), rank
        self._hand = self._station.hand
        self.island = self._station.seat.island
        # As of the last round collected, or the last entry. So it is the same on every host.
        self.live: tuple[int, ...] = ()
        # How many means the job has collected since it was founded.
        self.rounds = 0
        # It has left a wait to stop, or has closed. From then on `share` asks nobody.
        self.has_left = False
        # The others had finished when it came, so its means are its own.
        self.is_last = False
        # A small JSON value that goes with each round that this process starts, and those of its
        # opposite numbers and itself that came with the last round collected, by island.
        self.note: Any = None
        self.notes: dict[int, Any] = {}
        # Islands that both have any must have the same, as a round starts.
        self.feeding: Mapping[str, str] = {}
        self._unstarted = 0
        self._uncollected: set[int] = set()
        self._newest_collected = -1
        self._step: int | None = None
        # A joiner starts these again, at a later step than the others did.
        self._repeats_until = 0
        self._saved: tuple[Place, Give] | None = None
        # What `give` gave in the present wait.
        self._gift: list[Gift | None] = []
        self._joiner: Sequence[int] | None = None
        self._is_asked: Callable[[], bool] = lambda: False
        self._on_leaving: Callable[[], object] = lambda: None

    @property
    def seated(self) -> list[int]:
        """The live islands that are still on the roster. Hosts learn of a change one by one."""
        return self._hand.seated

    @property
    def departed(self) -> list[int]:
        """Those of them that have said farewell."""
        return self._hand.departed

    @property
    def roster_number(self) -> int:
        """Of a roster that has this island, and that is no older than any round collected."""
        return self._hand.roster_number

    def enter(self) -> Handover | None:
        """Waits until this island is live. None means that it is a founder, or was live before.

        It raises FinishedError if no island is live and some have finished.
        """
        return self._enter(takes_state=True)

    def start(
        self, parts: Sequence[Part], weight: float = 1, bfloat16: bool = False
    ) -> Round | OwnRound:
        """Begins a weighted mean, on other threads. Rounds run in the order of their starts.

        Leaves are float16, bfloat16, float32 or float64; any other is a ValueError. `weight` is the
        island's, so it is the same on all its hosts. With 0, the data is not looked at.
        `bfloat16` rounds float32 and float64 leaves on their way out and back.
        Without an `enter` before it, it waits to found the job.
        """
        if not 0 <= (weight := float(weight)) < math.inf:
            raise ValueError(f"weight is {weight}; use a finite number, 0 or more")
        cargo = Cargo(parts, bool(bfloat16))
        if self.is_last:
            own = [part.data.copy() if weight else np.zeros_like(part.data) for part in parts]
            return OwnRound(Mean(own, weight, (self.island,)))
        brief = {"weight": weight, "tree": cargo.tree, "layout": cargo.layout}
        task = self._start("a mean over islands", {"bfloat16": str(bool(bfloat16))}, brief, cargo)
        return Round(task, self._collect)

    def after_step(self, step: int, give: Give) -> None:
        """Call it at each save, and after a restore. It may admit an island, and wait for it.

        `give` is called on all of an island's hosts or on none, on the script's thread: here, or
        in a later `result` that waits for an island. In that case a round that had been started
        and not collected at this save must be the first that the joiner starts.
        """
        if self.has_left:
            return
        self._raise_if_failed()
        uncollected = min(self._uncollected, default=self._unstarted)
        self._step = step = int(step)
        self._saved = Place(step, self.rounds, uncollected, self._unstarted), give
        if self._joiner is not None and not self._uncollected:
            hand, joiner = self._hand, self._joiner
            self._joiner = hand.admitted = None
            self._station.report(["saved", [joiner, self.live]])
            self._wait(lambda: hand.admitted is not None)
            self.live = tuple(hand.admitted or ())

    def forget_the_save(self) -> None:
        """The script has moved on from it, in a way that a joiner could not follow."""
        self._saved = None

    def share(self, topic: str, value: Any) -> dict[int, Any]:
        """Each live island's small JSON value, which is that of its process of rank 0.

        It is a round, so it updates `live`, but it does not wait for the minimum of islands.
        An island that stops alone, as on SIGTERM, must not call it.
        """
        value = json.loads(json.dumps(value))
        if self.has_left or self.is_last:
            return {self.island: value}
        brief = {"value": None if self._rank else value}
        verdict = self._collect(self._start(topic, {}, brief, None))
        return dict(zip(verdict["live"], verdict["values"]))

    def poll(self, topic: str, value: Any) -> dict[int, Any] | None:
        """As `share` if that comes next for every live island, and otherwise None.

        It is no round: one that another island has started goes on waiting, and nothing changes.
        """
        if self.has_left:
            return {self.island: value}
        task = self._start(topic, {}, {"value": value, "is_poll": True}, None)
        self._unstarted -= 1
        self._uncollected.remove(task.number)
        verdict = self._collect(task)
        if PUT_OFF in verdict:
            return None
        self.forget_the_save()  # A joiner would poll again, and nobody would answer.
        return dict(zip(verdict["live"], verdict["values"]))

    def agree(self, topic: str, settings: Mapping[str, object]) -> None:
        """Raises DisagreementError on every host unless all live islands hold the same."""
        held = self.share(topic, {name: str(value) for name, value in settings.items()})
        require_same({f"island {island}": theirs for island, theirs in held.items()})

    def send(self, island: int, label: str, parcel: Parcel) -> None:
        """To the opposite number on a live island. It never waits, and holds no round."""
        for seat, link in self._hand.links.copy().items():
            if seat.island == island:
                send_parcel(link, label, parcel)

    def receive(self, island: int, label: str) -> Parcel | None:
        """Waits for it. None means that some island of the last round has left the roster."""
        hand, began = self._hand, time.monotonic()

        def is_over() -> bool:
            if time.monotonic() - began > PATIENCE_SECONDS:
                self._station.late_sender = [island]
            return label in hand.mailbox.whole or len(hand.seated) < len(self.live)

        try:
            self._wait(is_over)
        finally:
            self._station.late_sender = []
        return hand.mailbox.whole.pop(label, None)

    def start_over(self) -> NoReturn:
        """Asks the operator to start all islands again, and waits to be stopped."""
        self._station.report(["start_over"])
        while True:
            self._wait(lambda: False)

    def leave_when(self, is_asked: Callable[[], bool], leave: Callable[[], object]) -> None:
        """How to get out of a wait for an island that is absent, slow or has said farewell.

        The waiting thread polls `is_asked`. Once it is true on any host, all of this island's
        hosts give up the same wait and call `leave`. If that returns, they raise SystemExit(0).
        """
        self._is_asked, self._on_leaving = is_asked, leave

    def close(self) -> None:
        """Says farewell, and waits until the others have all that they need. It runs at exit."""
        self.has_left, self._saved = True, None
        self._station.close()
        release()

    def _enter(self, *, takes_state: bool) -> Handover | None:
        if self.live:
            return None
        hand = self._hand
        self._station.report(["enter", takes_state])
        self._wait(lambda: hand.entered is not None)
        assert hand.entered is not None
        (live, donor), delivery, hand.delivery = hand.entered, hand.delivery, None
        self.live = tuple(live)
        if donor is None:
            return None
        assert delivery is not None
        assert delivery.place is not None
        self._step, self.rounds, self._unstarted, self._repeats_until = delivery.place
        return Handover(donor.island, self._step, self.rounds, delivery.extras, delivery.buffers)

    def _start(
        self, topic: str, settings: dict[str, str], brief: dict[str, Any], cargo: Cargo | None
    ) -> Task:
        if self.has_left:
            raise RuntimeError(f"island {self.island} has left the others, so it cannot do {topic}")
        self._enter(takes_state=False)
        self._raise_if_failed()
        number, self._unstarted = self._unstarted, self._unstarted + 1
        settings = {"what comes next": topic, "the round": str(number), **settings}
        step = None if number < self._repeats_until or "is_poll" in brief else self._step
        brief = {**brief, "note": self.note, "feeding": dict(self.feeding)}
        task = Task(number, {**brief, "topic": topic, "round": settings, "step": step}, cargo)
        self._uncollected.add(number)
        self._hand.tasks.append(task)
        self._station.report(["start", task.brief])
        return task

    def _collect(self, task: Task) -> Verdict:
        self._wait(lambda: task.verdict is not None)
        verdict = task.verdict or {}
        if task.number in self._uncollected:
            self._uncollected.remove(task.number)
            self.rounds += "layout" in task.brief and "disagreement" not in verdict
            if task.number > self._newest_collected:
                self._newest_collected = task.number
                self.live, self._joiner = tuple(verdict["live"]), verdict.get("joiner")
                self.notes = dict(zip(self.live, verdict.get("notes", ())))
        if "disagreement" in verdict:
            self._station.flush(farewell=False)  # The script's error may end the process at once.
            raise DisagreementError(verdict["disagreement"])
        return verdict

    def _raise_if_failed(self) -> None:
        if (error := self._hand.error) is not None:
            self._station.flush(farewell=False)
            raise error

    def _wait(self, is_over: Callable[[], bool]) -> None:
        hand = self._hand

        def has_news() -> bool:
            has_orders = hand.to_give or hand.muster is not None or hand.must_leave
            return bool(is_over() or has_orders or hand.error)

        self._station.is_awaited, asked = True, time.monotonic()
        try:
            while True:
                with hand.changed:
                    hand.changed.wait_for(has_news, _LOOK_SECONDS)
                    # All hosts get the same orders in the same order, and must act on them alike.
                    is_done, must_leave, error = is_over(), hand.must_leave, hand.error
                    muster = None if is_done else hand.muster
                    hand.muster = hand.muster if is_done else None
                    joiner = hand.to_give.popleft() if hand.to_give else None
                if joiner is not None:
                    self._give(joiner)
                elif is_done:
                    return
                if muster is not None:
                    self._station.report(["blocked", muster, self._can_give()])
                if joiner is None and error is not None:
                    self._raise_if_failed()
                if joiner is None and must_leave:
                    self._leave()
                if time.monotonic() - asked >= _LOOK_SECONDS:
                    asked = time.monotonic()
                    self._pass_on_a_stop()
        finally:
            self._station.is_awaited, self._gift = False, []

    def _pass_on_a_stop(self) -> bool:
        """Whether the wait goes on."""
        if self._is_asked():
            self._station.report(["stop"])
        return not (self._hand.must_leave or self._hand.error)

    def _can_give(self) -> bool:
        """A joiner goes on from the last save, so it must come to this very round."""
        if self._saved is None or self._saved[0].uncollected != self._hand.tasks[0].number:
            return False
        return self._wrapped() is not None

    def _wrapped(self) -> Gift | None:
        assert self._saved is not None
        self._gift = self._gift or [self._saved[1]()]
        return self._gift[0]

    def _give(self, joiner: Seat) -> None:
        assert self._saved is not None
        gift = self._wrapped()
        if link := self._hand.links.get(joiner):
            send_gift(link, gift, self._saved[0], self._pass_on_a_stop)

    def _leave(self) -> NoReturn:
        if not self.has_left:
            self.has_left, self._station.is_awaited = True, False
            self._station.flush(farewell=True)
            self._on_leaving()
        raise SystemExit(0)
