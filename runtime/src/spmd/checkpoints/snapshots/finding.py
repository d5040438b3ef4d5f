"""Finding the newest snapshot that is whole, and loading it. All hosts come to the same one."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from spmd.checkpoints.reading import Found
from spmd.checkpoints.snapshots import image
from spmd.checkpoints.snapshots.choosing import Choice, choose
from spmd.checkpoints.snapshots.image import Cutter, Unusable
from spmd.checkpoints.snapshots.link import FAILURES, Port
from spmd.checkpoints.snapshots.shelf import Buffer, Label, Shelf, spare
from spmd.checkpoints.snapshots.taking import first_problem
from spmd.peers.group import Peers
from spmd_supervisor.joining import memory


class Finder:
    def __init__(self, shelf: Shelf, port: Port | None, peers: Peers, excuse: str) -> None:
        """`excuse` is why this host has no snapshots, if it knows."""
        self._shelf, self._port, self._peers = shelf, port, peers
        post = [[buffer.label for buffer in shelf.buffers], excuse, port and port.address]
        fields, self._addresses = peers.settle("the newest snapshot", post, _judge)
        self.choice = Choice(*fields)

    def load(self, cutter: Cutter, like: Any, allow_cast: bool, stored: int | None) -> Found:
        """Raises Unusable on all hosts, with `like` unchanged, if any cannot use its part."""
        step, problem, raised = self.choice.step, "", None
        assert step is not None
        try:
            buffer = self._fetch(step)
            label = buffer.label
            assert label is not None
            description, order, excused, pieces = image.read(buffer.body(label.size))
            put_in_place = cutter.fit(description, pieces, like, allow_cast)
        except FAILURES as error:
            problem = f"the snapshot of step {step} cannot be used: {error}"
        except Exception as error:
            raised = error
        if problem := self._peers.settle("a snapshot's parts", problem, first_problem, raised):
            raise Unusable(problem)
        # Later steps will be trained again, and must never be mixed with what is left of these.
        self._shelf.keep_only(step)
        for other in self._shelf.own:
            if other is not buffer and buffer in self._shelf.own:
                other.erase()
        try:
            restored = put_in_place()
        except Exception as error:
            raised = error
        self._peers.any("the loading of a snapshot", False, raised)
        holders = [holder for holder, _ in self.choice.sources]
        origin = "Snapshot" if holders == self._peers.members else "PeerSnapshot"
        return Found(step, restored.state, order, stored, (), origin, restored.held, excused)

    def _fetch(self, step: int) -> Buffer:
        holder, number = self.choice.sources[self._peers.process]
        if holder == self._peers.process or self._port is None:
            return self._shelf.buffers[number]

        def make_room(label: Label) -> Buffer:
            buffer, room = spare(self._shelf.own, step), memory.room()
            # The state that is made of it takes as much again.
            if room and (need := 2 * label.size - buffer.capacity) > room.free:
                raise Unusable(f"it needs {need:,} bytes, and {room.free:,} are free")
            buffer.reserve(label.size)
            return buffer

        try:
            with closing(self._port.dial(self._addresses[holder])) as link:
                return link.pull(number, make_room)
        except FAILURES as error:
            who = self._peers.host
            raise Unusable(f"{who} did not get its shards from process {holder}: {error}") from None


def _judge(posts: dict[str, Any]) -> tuple[Choice, Any]:
    shelves, excuses, addresses = zip(*posts.values())
    choice = choose([[label and Label(*label) for label in labels] for labels in shelves])
    if choice.newest is None:
        choice = choice._replace(why=next(filter(None, excuses), ""))
    return choice, addresses
