"""The thread that joins a process to the roster, its captain and its opposite numbers."""

from __future__ import annotations

import json
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from spmd.errors import DisagreementError, PeerError
from spmd.islands.captain import Captain
from spmd.islands.channel import SILENCE_SECONDS, cipher
from spmd.islands.doors import Place
from spmd.islands.hand import Hand
from spmd.islands.link import Link, Message
from spmd.islands.membership import Membership
from spmd.islands.network import CAPTAIN, End, Network, Route
from spmd.islands.notes import Notes, Standing
from spmd.islands.seats import Roster, Seat, name_islands
from spmd.threads import join, started
from spmd.wording import name_process

_log = logging.getLogger("spmd")

# Between looks at the roster, while something waits on it and while nothing does.
_BUSY_SECONDS, _IDLE_SECONDS = 0.01, 0.1
_COMPLAIN_SECONDS = 60.0
_FAREWELL_SECONDS, _CUT_OFF_FAREWELL_SECONDS = 10.0, 2.0


class _Opposite(NamedTuple):
    name: str
    # Empty if it listens at its island's door.
    address: str
    # The number of a roster that has its seat. The captain's may be newer than ours.
    roster: int


class Station:
    def __init__(self, environ: Mapping[str, str], rank: int, processes: int) -> None:
        self._membership, self._notes = Membership.of(environ), Notes(environ)
        self.seat = Seat(self._membership.island, int(environ.get("SPMD_ATTEMPT") or 0))
        self._environ, self._rank, self._processes = environ, rank, processes
        self._has_door = int(environ.get("SPMD_PROCESS_ID") or 0) == 0
        self._encrypts = environ.get("SPMD_ENCRYPT_ISLANDS", "") not in ("", "0")
        if self._encrypts:
            cipher()
        self.hand = Hand(self.seat, self.report)
        # By the script. A round that runs behind its back holds nobody up.
        self.is_awaited = False
        # The island whose parcel the script has waited long for.
        self.late_sender: list[int] = []
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._captain: Captain | None = None
        self._network: Network | None = None
        self._to_captain: Link | None = None
        self._roster = Roster(-1, {}, (), b"")
        self._opposites: dict[Seat, _Opposite] = {}
        self._reached: set[Seat] = set()
        self._standing = Standing()
        # By island. On a slow link every round is a long wait.
        self._quiet_until: dict[int, float] = {}
        self._pid, self._is_closed = os.getpid(), False
        self._thread = started("spmd-islands", self._run)

    def post(self, event: Callable[[], None]) -> None:
        self._events.put(event)

    def report(self, message: Message) -> None:
        """To the captain, from any thread."""
        self.post(partial(self._report, message))

    def fail(self, error: Exception) -> None:
        self.hand.fail(error)
        said = f"{name_process(self._rank)} failed: {type(error).__name__}: {error}"
        is_shared = isinstance(error, (DisagreementError, PeerError))
        self.report(["fail", type(error).__name__, str(error) if is_shared else said])

    def flush(self, *, farewell: bool) -> None:
        """Waits until the others have heard all that we have said, or cannot be reached."""
        if os.getpid() != self._pid or self._network is None or self._is_closed:
            return
        began, is_sent = time.monotonic(), threading.Event()
        self.post(is_sent.set)
        is_sent.wait(_FAREWELL_SECONDS)
        links = [link for link in self._network.links().values() if link.was_up]
        for link in links:
            link.ask_for_count(farewell=farewell)
        for link in links:
            while not link.wait_for_backlog(0, _BUSY_SECONDS):
                most = _FAREWELL_SECONDS if link.is_up else _CUT_OFF_FAREWELL_SECONDS
                if time.monotonic() - began > most:
                    break

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self.flush(farewell=True)
        self._is_closed = True
        self.post(lambda: None)
        join(self._thread)
        if self._network is not None:
            self._network.close()
            self._notes.post(self._standing._replace(awaited=(), cut_off=()))

    def _run(self) -> None:
        try:
            self._open()
        except Exception as error:
            self.hand.fail(error)
            self._is_closed = True
        looked = 0.0
        while not self._is_closed:
            try:
                pause = _BUSY_SECONDS if self.hand.tasks or self.is_awaited else _IDLE_SECONDS
                if (left := looked + pause - time.monotonic()) <= 0:
                    looked = time.monotonic()
                    self._look()
                else:
                    with suppress(queue.Empty):
                        self._events.get(timeout=left)()
                self._let_the_captain_speak()
            except Exception as error:
                if self.hand.error is None:
                    self.fail(error)

    def _open(self) -> None:
        roster, began, has_warned = None, time.monotonic(), False
        while roster is None or not roster.doors.get(self.seat):
            roster = self._notes.new_roster() or roster
            if roster is not None and self.seat not in roster.doors:
                raise self._off_the_roster()
            if self._is_closed:
                return
            if time.monotonic() - began > SILENCE_SECONDS and not has_warned:
                has_warned = True
                _log.warning("waiting for the supervisor to say where the other islands are")
            time.sleep(0 if roster and roster.doors[self.seat] else _BUSY_SECONDS)
        network = Network(self.seat, roster.key, self._encrypts, self.fail)
        place = Place.of(self._environ, roster.doors[self.seat], has_door=self._has_door)
        address = network.listen(place)
        self._network = network
        if self._has_door:
            self._captain = Captain(self.seat, self._processes, self._membership, roster)
            for rank in set(range(self._processes)) - {self._rank}:
                self._link(CAPTAIN, End(self.seat, rank), "")
        else:
            self._to_captain = self._link(self._rank, End(self.seat, CAPTAIN), place.captain)
        self._see(roster)
        name = f"island {self.seat.island}'s {name_process(self._rank)}"
        self._report(["hello", [name, "" if self._has_door else address]])

    def _off_the_roster(self) -> PeerError:
        return PeerError(
            f"attempt {self.seat.attempt} of island {self.seat.island} is off the job's roster, so "
            "it must stop; the others go on without it, and its next attempt will join them"
        )

    def _look(self) -> None:
        roster = self._notes.new_roster()
        if roster is not None and roster.number >= self._roster.number:
            self._see(roster)
        self._post_standing()

    def _see(self, roster: Roster) -> None:
        assert self._network is not None
        self._roster = roster
        if self.seat not in roster.doors:
            self.hand.fail(self._off_the_roster())
        elif self._captain:
            for seat in set(roster.doors) - {self.seat}:
                self._link(CAPTAIN, End(seat, CAPTAIN), roster.doors[seat])
        if self._captain:
            self._captain.see(roster)
        self._tend_links()

    def _tend_links(self) -> None:
        assert self._network is not None
        roster = self._roster
        for seat, opposite in self._opposites.items():
            address = opposite.address or roster.doors.get(seat, "")
            self.hand.links[seat] = self._link(self._rank, End(seat, self._rank), address)
        for route in self._network.links():
            seat = route.to.seat
            is_too_new = seat in self._opposites and self._opposites[seat].roster > roster.number
            if self.seat not in roster.doors or not (seat in roster.doors or is_too_new):
                self._network.drop(route)
                self.hand.forget(seat)
                self._opposites.pop(seat, None)

    def _link(self, role: int, to: End, address: str) -> Link:
        assert self._network is not None
        route = Route(role, to)
        return self._network.link(route, address, lambda: _Receiver(self, route))

    def _report(self, message: Message) -> None:
        if self._captain:
            self._captain.hear_host(self._rank, json.loads(json.dumps(message)))
        elif self._to_captain:
            self._to_captain.send(message)

    def hear(self, route: Route, message: Message) -> None:
        if self._captain is None:
            self._obey(message)
        elif route.to.role == CAPTAIN:
            self._captain.hear_captain(route.to.seat, message)
        else:
            self._captain.hear_host(route.to.role, message)

    def notice(self, route: Route) -> None:
        assert self._network is not None
        if (link := self._network.links().get(route)) is None:
            return
        seat, is_opposite = route.to.seat, CAPTAIN not in (route.role, route.to.role)
        if is_opposite and link.was_up and seat not in self._reached:
            self._reached.add(seat)
            self._report(["linked", seat, True])
        if self._captain and link.heard_farewell and route.to.role == CAPTAIN:
            self._captain.hear_farewell(seat)
        self._post_standing()

    def _obey(self, order: Message) -> None:
        if order[0] == "meet":
            self._opposites[Seat(*order[1])] = _Opposite(*order[2:])
            self._tend_links()
        else:
            self.hand.obey(order)
            if order[0] in ("entered", "starts_over", "awaited"):
                self._post_standing()

    def _let_the_captain_speak(self) -> None:
        if not (self._captain and self._network):
            return
        if not (said := self._captain.advance(time.monotonic())):
            return
        links = self._network.links()
        for to, message in said:
            end = End(to, CAPTAIN) if isinstance(to, Seat) else End(self.seat, to)
            if link := links.get(Route(CAPTAIN, end)):
                link.send(message)
        # Last, since this host's own work would hold up the others' orders.
        for to, message in said:
            if to == self._rank:
                self._obey(message)

    def _post_standing(self) -> None:
        assert self._network is not None
        hand, before, troubles = self.hand, self._standing, {}
        for route, link in self._network.links().items():
            if route.to.seat != self.seat and _is_cut_off(route, link):
                troubles[route.to.seat] = link.trouble or "it has not connected"
        self._standing = now = Standing(
            live=hand.entered is not None,
            awaited=tuple(hand.awaited or self.late_sender) if self.is_awaited else (),
            cut_off=tuple(sorted(troubles)),
            starts_over=hand.starts_over,
        )
        self._notes.post(now)
        for seat in set(now.cut_off) - set(before.cut_off):
            opposite = self._opposites.get(seat)
            name = opposite.name if opposite else f"island {seat.island}"
            _log.warning("cut off from %s: %s; trying to reach it again", name, troubles[seat])
        for seat in (set(before.cut_off) - set(now.cut_off)) & set(self._roster.doors):
            _log.warning("no longer cut off from island %d", seat.island)
        clock = time.monotonic()
        if self._has_door and any(clock > self._quiet_until.get(one, 0) for one in now.awaited):
            self._quiet_until.update(dict.fromkeys(now.awaited, clock + _COMPLAIN_SECONDS))
            _log.warning("island %d is waiting for %s", self.seat.island, name_islands(now.awaited))
        if self._has_door and now.starts_over and not before.starts_over:
            _log.warning(
                "too few islands are live, and none has a saved state to hand over, so all will "
                "start again from the last checkpoint"
            )


def _is_cut_off(route: Route, link: Link) -> bool:
    if link.is_up or link.heard_farewell:
        return False
    is_known_to_listen = route.role != CAPTAIN or bool(link.trouble)
    return link.was_up or (is_known_to_listen and time.monotonic() - link.made_at > SILENCE_SECONDS)


class _Receiver:
    """Arrays are taken on the link's own thread, and everything else on the station's."""

    def __init__(self, station: Station, route: Route) -> None:
        self._station, self._route = station, route

    def room(self, message: Message, size: int) -> memoryview:
        return self._station.hand.room(self._route.to.seat, message, size)

    def take(self, message: Message, body: memoryview) -> None:
        station, route = self._station, self._route
        if CAPTAIN in (route.role, route.to.role):
            station.post(partial(station.hear, route, message))
        else:
            station.hand.take(route.to.seat, message, body)

    def changed(self) -> None:
        self._station.post(partial(self._station.notice, self._route))

    def failed(self, error: Exception) -> None:
        self._station.fail(error)
