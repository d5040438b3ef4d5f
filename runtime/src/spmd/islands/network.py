"""A process's listener and its links, which it keeps dialling for as long as they are wanted."""

from __future__ import annotations

import errno
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from spmd.errors import DisagreementError
from spmd.islands.channel import SILENCE_SECONDS, VERSION, Channel
from spmd.islands.doors import Place, split_address
from spmd.islands.link import Link, Receiver
from spmd.islands.seats import Seat
from spmd.peers.group import require_same
from spmd.threads import started

# The role of an island's captain. A process's other role is its rank.
CAPTAIN = -1

_MOST_STRANGERS = 128
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.25
_BIND_SECONDS = 10.0


class End(NamedTuple):
    seat: Seat
    role: int


class Route(NamedTuple):
    # Ours.
    role: int
    to: End


class Network:
    def __init__(
        self, seat: Seat, key: bytes, encrypts: bool, fail: Callable[[Exception], None]
    ) -> None:
        self._seat, self._key, self._encrypts, self._fail = seat, key, encrypts, fail
        self._changed = threading.Condition()
        self._links: dict[Route, Link] = {}
        self._addresses: dict[Route, str] = {}
        # Those that have yet to show the key, oldest first.
        self._strangers: list[Channel] = []
        self._listener: socket.socket | None = None
        self._is_closed = False

    def listen(self, place: Place) -> str:
        """Gives the address at which other islands reach this process."""
        deadline = time.monotonic() + _BIND_SECONDS
        while self._listener is None:
            try:
                self._listener = place.listen()
            except OSError as error:
                may_pass = isinstance(error, socket.gaierror) or error.errno == errno.EADDRINUSE
                if not may_pass or time.monotonic() > deadline:
                    raise OSError(f"cannot listen for other islands {place}: {error}") from error
                time.sleep(_LONGEST_PAUSE_SECONDS)
        started("spmd-islands-listen", partial(self._accept, self._listener))
        return place.address_of(self._listener)

    def links(self) -> dict[Route, Link]:
        with self._changed:
            return dict(self._links)

    def link(self, route: Route, address: str, receiver: Callable[[], Receiver]) -> Link:
        """Makes it, if it is new. Of its two ends, the higher dials."""
        with self._changed:
            self._addresses[route] = address
            if route not in self._links:
                self._links[route] = link = Link(receiver())
                self._changed.notify_all()
                if End(self._seat, route.role) > route.to:
                    started("spmd-islands-dial", partial(self._keep_dialling, route, link))
            return self._links[route]

    def drop(self, route: Route) -> None:
        with self._changed:
            self._links.pop(route).close()
            del self._addresses[route]

    def close(self) -> None:
        self._is_closed = True
        if self._listener is not None:
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
        for link in self.links().values():
            link.close()

    def _keep_dialling(self, route: Route, link: Link) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not (link.is_closed or link.heard_farewell):
            began = time.monotonic()
            try:
                if address := self._addresses.get(route):
                    self._dial(route, link, address)
            except ConnectionRefusedError:
                # Its script may take minutes to come to the first use of islands.
                link.trouble = "nothing listens there" if link.was_up else ""
            except OSError as error:
                link.trouble = error.strerror or str(error)
            if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _dial(self, route: Route, link: Link, address: str) -> None:
        with closing(
            Channel(socket.create_connection(split_address(address), SILENCE_SECONDS))
        ) as channel:
            theirs = channel.greet(self._key, {**self._greeting(), "route": route}, dials=True)
            if Seat(*theirs["seat"]) != route.to.seat:
                raise ConnectionError("another island or attempt answers there")
            if self._is_like_us(theirs):
                link.serve(channel)

    def _accept(self, listener: socket.socket) -> None:
        while not self._is_closed:
            try:
                channel = Channel(listener.accept()[0])
            except OSError:
                time.sleep(_FIRST_PAUSE_SECONDS)
                continue
            with self._changed:
                self._strangers.append(channel)
                # The oldest makes room, so that idle connections cannot keep an island out.
                if len(self._strangers) > _MOST_STRANGERS:
                    self._strangers[0].cut()
                    self._changed.wait_for(lambda: len(self._strangers) <= _MOST_STRANGERS)
            started("spmd-islands-receive", partial(self._answer, channel))

    def _answer(self, channel: Channel) -> None:
        with closing(channel), suppress(OSError):
            try:
                theirs = channel.greet(self._key, self._greeting(), dials=False)
            finally:
                with self._changed:
                    self._strangers.remove(channel)
                    self._changed.notify_all()
            if not self._is_like_us(theirs):
                return
            their_role, (seat, role) = theirs["route"]
            route = Route(role, End(Seat(*theirs["seat"]), their_role))
            if Seat(*seat) != self._seat:
                return
            with self._changed:
                # It may have heard of us before we hear of it.
                link = self._changed.wait_for(lambda: self._links.get(route), SILENCE_SECONDS / 2)
            if link is not None:
                link.serve(channel)

    def _greeting(self) -> dict[str, Any]:
        return {"seat": self._seat, "encrypts": self._encrypts, "host": socket.gethostname()}

    def _is_like_us(self, theirs: dict[str, Any]) -> bool:
        settings = {}
        for side, one in (("this", {**self._greeting(), "version": VERSION}), ("another", theirs)):
            settings[f"{side} process, of island {one['seat'][0]} on {one['host']}"] = {
                "the version of the islands' protocol": str(one["version"]),
                "SPMD_ENCRYPT_ISLANDS": "1" if one["encrypts"] else "not set",
            }
        try:
            require_same(settings)
        except DisagreementError as error:
            self._fail(error)
            return False
        return True
