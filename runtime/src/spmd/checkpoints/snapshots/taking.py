"""Taking snapshots beside the training loop.

Each snapshot is a *turn*: a process fills one of its two buffers, sends that to its keeper, and
then holds a round with all the others. The step is *safe* once that round has ended. No turn starts
before the last has ended, and none touches a buffer that holds the safe step. So however far one
host runs ahead, and whichever one is lost, that step is whole.

A buffer is examined for inf and NaN before it is sealed. A turn in which any host finds some is not
safe, so the last finite step stays however many such turns follow.
"""

from __future__ import annotations

import logging
import math
import os
import queue
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from spmd.checkpoints import finite
from spmd.checkpoints.snapshots import planning
from spmd.checkpoints.snapshots.image import Cut, Image, Unusable
from spmd.checkpoints.snapshots.link import FAILURES, Address, Link, Port
from spmd.checkpoints.snapshots.shelf import NOBODY, Buffer, Label, Shelf, spare
from spmd.loop.steps import DataOrder
from spmd.peers.group import Left, Peers
from spmd.threads import join, started
from spmd_supervisor.joining import memory

_log = logging.getLogger("spmd")

# Room for a state that grows a little, such as by a list of losses.
_SLACK_BYTES = 2**20
_REDIAL_SECONDS = 300.0


class _Plan(NamedTuple):
    """For each process: the first that has the same shards, its keeper, and the copy it keeps."""

    firsts: Sequence[int]
    keepers: Sequence[Address | None]
    copies: Sequence[int]


class Terms(NamedTuple):
    """What goes with a state."""

    order: DataOrder | None
    # None if it is not to be examined.
    excused: finite.Levels | None = None
    # False while a restart must still be able to train an earlier step again.
    may_count: bool = True


class _Filled(NamedTuple):
    """With neither a buffer nor a problem, the state has outgrown the buffers."""

    buffer: Buffer | None = None
    image: Image | None = None
    problem: str = ""


class Taker:
    """All hosts make the same calls, and all raise Unusable at the same one."""

    def __init__(
        self, shelf: Shelf, port: Port | None, peers: Peers, environ: Mapping[str, str]
    ) -> None:
        self._shelf, self._port, self._peers, self._environ = shelf, port, peers, environ
        self._aside = peers.aside()
        self.safe: int | None = None
        self._plan: _Plan | None = None
        self._owners, self._capacity = "", 0
        self._link: Link | None = None
        self._dial_at = 0.0
        self._was_finite = True
        self._turn: Future[None] | None = None
        self._work: queue.SimpleQueue[tuple[Future[None], Callable[[], None]] | None]
        self._work = queue.SimpleQueue()
        self._thread = started("spmd-snapshot", self._run)

    def wait(self) -> None:
        """For the last turn. Raises Left if another host has closed its Checkpointer."""
        if self._turn is not None:
            self._turn.result()

    def settle_down(self) -> None:
        """Waits for the last turn, whatever has become of it."""
        with suppress(Unusable, Left):
            self.wait()

    def take(self, cut: Cut, terms: Terms, step: int | None) -> None:
        """With no step, it only makes room. The last turn must have ended."""
        if self._plan is None:
            self._prepare(cut, terms)
        if step is None:
            return
        shelf, count = self._shelf, len(self._peers.members)
        label = Label(shelf.job, shelf.folder, count, step, self._owners, size=0)
        fill = partial(self._fill, cut, terms)
        filled = fill if cut.is_private else partial(_given, fill())
        self._turn = Future()
        self._work.put((self._turn, partial(self._finish_turn, label, terms, filled)))

    def close(self) -> None:
        """It needs no other host. A copy into this host's own memory gets time to end."""
        self._dial_at = math.inf
        if self._aside is not None:
            self._aside.cancel()
        if (link := self._link) is not None:
            link.interrupt()
        self._work.put(None)
        join(self._thread)
        self._hang_up()

    def _prepare(self, cut: Cut, terms: Terms) -> None:
        self._shelf.keep_only(self.safe)
        self._hang_up()
        try:
            image = Image(cut, terms.order, terms.excused)
            member, problem = self._as_member(image, cut.is_private), ""
        except Unusable as error:
            member, problem = None, str(error)
        post = [problem, member, self._port and self._port.address]
        problem, fields = self._peers.settle("the room for snapshots", post, _make_plan)
        if problem or member is None:
            raise Unusable(problem)
        plan, process = _Plan(*fields), self._peers.process
        try:
            for buffer in self._shelf.own:
                buffer.reserve(member.size)
            for buffer in self._shelf.copies if plan.copies[process] else ():
                buffer.reserve(plan.copies[process])
        except OSError as error:
            problem = f"{self._peers.host} was refused the memory ({error}); give it more"
        if problem := self._peers.settle("the memory for snapshots", problem, first_problem):
            raise Unusable(problem)
        alike = (at for at, first in enumerate(plan.firsts) if first == plan.firsts[process])
        self._plan, self._capacity = plan, member.size
        self._owners = hex(sum(1 << at for at in alike))

    def _as_member(self, image: Image, is_private: bool) -> planning.Member:
        name, room = socket.gethostname(), memory.room()
        physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        free, limit = room or (physical, physical)
        slice_id, node = self._environ.get("SPMD_SLICE_ID", "0"), self._environ.get("SPMD_NODE")
        return planning.Member(
            host=f"{slice_id}-{self._environ.get('SPMD_HOST_ID', self._peers.process)}",
            node=node or name,
            slice=slice_id,
            likeness=image.likeness,
            size=image.size + _SLACK_BYTES,
            # A checkpoint that is being written has a copy too.
            passing=image.size * (2 if is_private else 1),
            capacities=[buffer.capacity for buffer in self._shelf.buffers],
            # Pods with no limit share their node's memory.
            pool=node if node and limit >= physical else name,
            free=free,
            limit=limit,
        )

    def _run(self) -> None:
        with self._aside or nullcontext():
            while work := self._work.get():
                try:
                    work[1]()
                except BaseException as error:
                    work[0].set_exception(error)
                    return
                turn, work = work[0], None  # The work holds a copy of the state.
                turn.set_result(None)

    def _fill(self, cut: Cut, terms: Terms) -> _Filled:
        try:
            image = Image(cut, terms.order, terms.excused)
            buffer = spare(self._shelf.own, self.safe)
        except Unusable as error:
            return _Filled(problem=str(error))
        if image.size > self._capacity:
            return _Filled()
        buffer.erase()
        image.write(buffer.body(image.size))
        return _Filled(buffer, image)

    def _finish_turn(self, label: Label, terms: Terms, filled: Callable[[], _Filled]) -> None:
        plan, process = self._plan, self._peers.process
        assert plan is not None
        buffer, image, problem = filled()
        fault, trouble = "", None
        if buffer and image:
            fault = _seal(buffer, image, label, terms)
            if terms.may_count and not fault:
                trouble = self._send(buffer, plan.keepers[process])
        likeness = image.likeness if image else ""
        post = [problem, plan.firsts[process], likeness, fault, terms.may_count]
        if self._aside is None:
            verdict = _judge_turn({self._peers.host: post})
        else:
            verdict = self._aside.settle("a snapshot", post, _judge_turn)
        problem, went_to_plan, fault, counts = verdict
        if problem:
            raise Unusable(problem)
        if not went_to_plan:
            self._shelf.keep_only(self.safe)
            self._plan = None
            return
        if fault and self._was_finite and self._peers.leads:
            message = "step %d is not finite: it has %s. No snapshot is kept of such a state"
            _log.warning(message, label.step, fault)
        self._was_finite = not fault
        if counts:
            self.safe = label.step
        if trouble:  # Only now is it known that the keeper has not simply died.
            _log.warning("%s", trouble)
        for unused in () if plan.copies[process] else self._shelf.copies:
            unused.free()

    def _send(self, buffer: Buffer, keeper: Address | None) -> str | None:
        if keeper is None or self._port is None or time.monotonic() < self._dial_at:
            return None
        try:
            self._link = self._link or self._port.dial(keeper)
            self._link.push(buffer, self.safe)
        except FAILURES as error:
            self._hang_up()
            self._dial_at = time.monotonic() + _REDIAL_SECONDS
            return (
                f"{self._peers.host} cannot copy its snapshots to {keeper[0]} port {keeper[1]} "
                f"({error}), so they would be lost with it; let the job's hosts reach each other "
                f"on any port. It tries again in {_REDIAL_SECONDS:.0f} s"
            )
        return None

    def _hang_up(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()


def _seal(buffer: Buffer, image: Image, label: Label, terms: Terms) -> str:
    """Returns what is not finite in it, if anything is."""
    fault = ""
    if terms.excused is not None:
        fault = finite.fault(finite.levels_of(image.blocks(buffer.body(image.size))), terms.excused)
    if fault:
        buffer.seal(label._replace(owners=NOBODY))
    elif terms.may_count:
        buffer.seal(label._replace(size=image.size))
    return fault


def _given(filled: _Filled) -> _Filled:
    return filled


def first_problem(problems: dict[str, str]) -> str:
    return next(filter(None, problems.values()), "")


def _make_plan(posts: dict[str, Any]) -> tuple[str, _Plan | None]:
    problems, fields, addresses = zip(*posts.values())
    if any(problems):
        return next(filter(None, problems)), None
    members = [planning.Member(*each) for each in fields]
    keepers = planning.keepers(members)
    copies = planning.copy_sizes(members, keepers)
    try:
        planning.require_room(members, copies)
    except Unusable as error:
        return str(error), None
    first_of: dict[str, int] = {}
    firsts = [first_of.setdefault(member.likeness, at) for at, member in enumerate(members)]
    return "", _Plan(firsts, [None if at is None else addresses[at] for at in keepers], copies)


def _judge_turn(posts: dict[str, Any]) -> tuple[str, bool, str, bool]:
    """A state that has outgrown its buffers, or replicas that have parted, need a new plan."""
    problems, firsts, likenesses, faults, may_count = zip(*posts.values())
    are_alike = len(set(zip(firsts, likenesses))) == len(set(firsts))
    problem, fault = (next(filter(None, each), "") for each in (problems, faults))
    return problem, all(likenesses) and are_alike, fault, all(may_count) and not fault
