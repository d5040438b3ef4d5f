"""What each process does on its captain's orders, and what its script may learn of that."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from spmd.errors import DisagreementError, PeerError
from spmd.islands.ballot import Verdict
from spmd.islands.cargo import Array, Cargo
from spmd.islands.exchange import MEAN, TERM, Dock, Exchange
from spmd.islands.handover import GIVEN, Delivery
from spmd.islands.link import Link, Message
from spmd.islands.parcels import PARCEL, Mailbox
from spmd.islands.parts import FinishedError
from spmd.islands.seats import Seat, View, view_of

_ERRORS = {kind.__name__: kind for kind in (DisagreementError, FinishedError)}


@dataclass
class Task:
    """This process's side of a round."""

    number: int
    brief: dict[str, Any]
    cargo: Cargo | None
    verdict: Verdict | None = None
    arrays: list[Array] = field(default_factory=list)


class Hand:
    """Orders come on one thread. The script reads the public fields, and waits on `changed`."""

    def __init__(self, seat: Seat, report: Callable[[Message], None]) -> None:
        self._seat, self._report = seat, report
        self.changed = threading.Condition()
        # To the opposite numbers.
        self.links: dict[Seat, Link] = {}
        # Those that have not ended, oldest first.
        self.tasks: deque[Task] = deque()
        self._dock = Dock()
        self.mailbox = Mailbox()
        self._deliveries: dict[Seat, Delivery] = {}
        # The live islands when this one entered, with its donor and what that gave.
        self.entered: tuple[list[int], Seat | None] | None = None
        self.delivery: Delivery | None = None
        # The turn of a muster that waits to hear whether this host can give its state.
        self.muster: int | None = None
        self._last_muster = -1
        self.to_give: deque[Seat] = deque()
        # The live islands after the last admission.
        self.admitted: list[int] | None = None
        self.awaited: list[int] = []
        self.seated: list[int] = []
        self.departed: list[int] = []
        self.roster_number = 0
        self.starts_over = self.must_leave = False
        self.error: Exception | None = None

    def obey(self, order: Message) -> None:
        verb, *rest = order
        if verb == "exchange":
            self._exchange(rest[0], view_of(rest[1]))
            return
        if verb == "describe":
            cargo = self.tasks[0].cargo
            self._report(["outline", rest[0], cargo.outline() if cargo else {}])
            return
        with self.changed:
            if verb == "ended":
                self._end(*rest)
            elif verb == "entered":
                donor = rest[1] and Seat(*rest[1])
                self.delivery, self.entered = self._deliveries.get(donor), (rest[0], donor)
                self._deliveries = {}
            elif verb == "muster":
                self._dock.clear(rest[0])
                if rest[0] != self._last_muster:  # One answer serves all of the turn's views.
                    self.muster = self._last_muster = rest[0]
            elif verb == "give":
                self.to_give.append(Seat(*rest[0]))
            elif verb == "admitted":
                self.admitted = rest[0]
            elif verb == "awaited":
                self.awaited = rest[0]
            elif verb == "present":
                self.seated, self.departed, self.roster_number = rest
            elif verb == "starts_over":
                self.starts_over = True
            elif verb == "leave":
                self.must_leave = True
            else:
                self.fail(_ERRORS.get(rest[0], PeerError)(rest[1]))
            self.changed.notify_all()

    def fail(self, error: Exception) -> None:
        with self.changed:
            self.error = self.error or error
            self.changed.notify_all()

    def forget(self, seat: Seat) -> None:
        with self.changed:
            self.links.pop(seat, None)
            # A whole one stays, since the captain may have chosen it.
            if (delivery := self._deliveries.get(seat)) and delivery.place is None:
                del self._deliveries[seat]

    def room(self, sender: Seat, message: Message, size: int) -> memoryview:
        if message[0] in (TERM, MEAN):
            return self._dock.room(sender, message, size)
        if message[0] == PARCEL:
            return self.mailbox.room(message, size)
        if delivery := self._deliveries.get(sender):
            return delivery.room(message, size)
        return memoryview(bytearray(size))

    def take(self, sender: Seat, message: Message, body: memoryview) -> None:
        if message[0] in (TERM, MEAN):
            self._dock.take(sender, message, body)
            return
        with self.changed:
            if message[0] == PARCEL:
                self.mailbox.take(message)
                self.changed.notify_all()
                return
            # A donor that has been replaced may still be sending, and must not begin afresh.
            if sender not in self.links or self.entered is not None:
                return
            (delivery := self._deliveries.setdefault(sender, Delivery())).take(message)
        if message[0] == GIVEN:
            self._report(["fetched", sender, delivery.place is not None])

    def _exchange(self, turn: int, view: View) -> None:
        task, has = self.tasks[0], ["has", turn, view]
        self._dock.clear(turn)
        links = {seat: self.links[seat] for seat in view if seat in self.links}
        if task.cargo is None:
            self._report(has)
        elif len(links) == len(view) - 1:  # Otherwise one has left, and another order will come.
            weight, report = task.brief["weight"], self._report
            self._dock.begin(
                Exchange(turn, self._seat, view, task.cargo, weight, links, lambda: report(has))
            )

    def _end(self, turn: int, verdict: Verdict) -> None:
        task, exchange = self.tasks.popleft(), self._dock.clear(turn + 1)
        if exchange is not None and "disagreement" not in verdict:
            task.arrays = exchange.arrays()
        task.cargo, task.verdict = None, verdict
