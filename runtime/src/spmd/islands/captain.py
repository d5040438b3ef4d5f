"""The one in each island who decides with the other islands, and gives its hosts orders. No I/O."""

from __future__ import annotations

from spmd.islands.council import Council
from spmd.islands.entry import Admission, Entry
from spmd.islands.link import Message
from spmd.islands.membership import Membership
from spmd.islands.parts import FinishedError
from spmd.islands.seats import Roster, Seat, islands_in, name_islands
from spmd.islands.turns import Turns

# A wait that is longer than this is named, and a host that is asked to stop may leave it.
PATIENCE_SECONDS = 3.0


class Captain:
    """After any of its other methods, call `advance`."""

    def __init__(self, seat: Seat, hosts: int, membership: Membership, roster: Roster) -> None:
        self._council = Council(seat, hosts, membership, roster)
        self._entry, self._turns = Entry(self._council), Turns(self._council)
        # What the island waits in, and since when.
        self._wait: object = None
        self._since = 0.0
        self._awaited: list[int] = []
        self._present: list[object] = []
        self._is_asked_to_stop = self._has_left = False

    def see(self, roster: Roster) -> None:
        council = self._council
        newcomers = [seat for seat in roster.doors if seat not in council.roster.doors]
        for seat in set(council.others) - set(roster.doors):
            council.statuses.pop(seat, None)
            council.forget(("linked", seat))
        council.roster = roster
        council.tell(newcomers, ["status", dict(council.statuses[council.seat])])

    def hear_host(self, rank: int, message: Message) -> None:
        council, (verb, *rest) = self._council, message
        if verb == "start":
            self._turns.briefs[rank].append(rest[0])
        elif verb == "has":
            self._turns.has_arrays(rank, *rest)
        elif verb in ("blocked", "outline"):
            if rest[0] == council.turn:
                council.record((verb, council.turn), rank, rest[1])
        elif verb in ("linked", "fetched"):
            council.record((verb, Seat(*rest[0])), rank, rest[1])
        elif verb == "stop":
            self._is_asked_to_stop = True
        elif verb == "start_over":
            self._start_over()
        elif verb == "fail":
            council.halt(*message)
        else:
            council.record(verb, rank, rest[0])
        if verb == "hello" and (hosts := council.from_all("hello")):
            council.announce(hosts=hosts)
        if verb == "saved" and (saved := council.from_all("saved")):
            council.forget("saved")
            joiner, live = saved[0]
            self._turns.admission = Admission(council, Seat(*joiner), live, can_give=True)

    def hear_captain(self, seat: Seat, message: Message) -> None:
        council, (verb, *rest) = self._council, message
        if seat not in council.roster.doors:
            return
        if verb == "status":
            council.statuses.setdefault(seat, {}).update(rest[0])
            if len(hosts := rest[0].get("hosts", ())) == council.hosts:
                for rank, host in enumerate(hosts):
                    council.outbox.append((rank, ["meet", seat, *host, council.roster.number]))
        elif verb == "invite":
            self._entry.invitations[seat] = rest[0]
        elif verb == "pull":
            council.order("give", seat)
        else:
            self._turns.hear(seat, verb, *rest)

    def hear_farewell(self, seat: Seat) -> None:
        self._council.departed.add(seat)

    def advance(self, now: float) -> list[tuple[Seat | int, Message]]:
        """Gives what there is to say, each for another captain or for the host of that rank."""
        council = self._council
        if council.seat not in council.roster.doors:
            council.is_halted = True
        self._tell_who_is_present()
        if not (council.members or council.is_halted):
            self._entry.advance()
        if council.members:
            self._turns.advance()
        self._tell_who_is_present()
        self._mind_the_wait(now)
        said, council.outbox = council.outbox, []
        return said

    def _start_over(self) -> None:
        council = self._council
        if finished := council.roster.finished:  # It would finish as early the next time.
            problem = f"{name_islands(finished)} finished while island {council.seat.island}"
            council.fail(FinishedError(f"{problem} needs it; give all the same number of steps"))
        elif not council.is_halted:
            council.halt("starts_over")

    def _tell_who_is_present(self) -> None:
        council, admission = self._council, self._turns.admission
        seats = [seat for seat in council.view if not admission or seat != admission.joiner]
        departed = islands_in(council.departed.intersection(seats))
        present: list[object] = [islands_in(seats), departed, council.roster.number]
        if present != self._present and council.seat in council.roster.doors:
            self._present = present
            council.order("present", *present)

    def _mind_the_wait(self, now: float) -> None:
        council, turns = self._council, self._turns
        is_entering = not council.members and bool(council.from_all("enter"))
        awaited = self._entry.awaited() if is_entering else turns.awaited()
        wait = (council.turn, is_entering, bool(turns.admission), bool(awaited))
        if wait != self._wait:
            # A host asks again in each wait. One that has ended is no reason to leave the next.
            self._wait, self._since, self._is_asked_to_stop = wait, now, False
        is_long = bool(awaited) and now - self._since > PATIENCE_SECONDS
        if (named := awaited if is_long else []) != self._awaited:
            self._awaited = named
            council.order("awaited", named)
        is_stuck = is_long or is_entering or council.is_halted or turns.is_hopeless
        if self._is_asked_to_stop and is_stuck and not self._has_left:
            self._has_left = True
            council.halt("leave")
