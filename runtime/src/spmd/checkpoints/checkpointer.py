"""The rules of a Checkpointer. Every choice here comes out the same on all hosts."""

from __future__ import annotations

import logging
import operator
import os
from functools import partial
from typing import Any, NamedTuple, TypeVar

from spmd.arguments import whole_number, whole_number_or_none
from spmd.checkpoints.examiner import Examiner, Surveyor
from spmd.checkpoints.metrics import Scoreboard, as_number
from spmd.checkpoints.notes import Notes
from spmd.checkpoints.prompts import Prompts, checked_seconds
from spmd.checkpoints.resuming import Search, checked_step
from spmd.checkpoints.retention import Best, Retention, ranked
from spmd.checkpoints.sharing import first_host_does, require_shared
from spmd.checkpoints.snapshots.image import Cutter
from spmd.checkpoints.snapshots.keeper import Snapshots
from spmd.checkpoints.storage import Storage, pack_together
from spmd.checkpoints.writer import Writer
from spmd.loop.notice import SyncPoint
from spmd.loop.orders import order_changes
from spmd.loop.positions import with_all_positions
from spmd.loop.steps import DataOrder
from spmd.loop.training import TrainingLoop
from spmd.peers.group import Peers

_log = logging.getLogger("spmd")

State = TypeVar("State")
Self = TypeVar("Self", bound="BaseCheckpointer")


class Rules(NamedTuple):
    every_seconds: float | None = None
    retention: Retention = Retention()
    # None if states are not examined for inf and NaN.
    surveyor: Surveyor | None = None


class Unsaved(NamedTuple):
    step: int
    held: Any


def is_due(previous: int | None, step: int, every: int | None) -> bool:
    """Whether an interval has ended since the last call. A loop may skip the step that ends one."""
    if every is None:
        return False
    return (step + 1) // every > (0 if previous is None else (previous + 1) // every)


class BaseCheckpointer:
    """A framework's Checkpointer supplies the storage, and documents the arguments."""

    def __init__(
        self,
        storage: Storage,
        peers: Peers,
        loop: TrainingLoop,
        every: int | None,
        sync_point: SyncPoint | None = None,
        snapshot_every: int | None = None,
        cutter: Cutter | None = None,
        rules: Rules | None = None,
    ) -> None:
        seconds, self._retention, surveyor = rules or Rules()
        seconds = checked_seconds(seconds)
        self._storage, self._peers, self._loop = storage, peers, loop
        self._every = whole_number_or_none("every", every, 1)
        self._snapshot_every = whole_number_or_none("snapshot_every", snapshot_every, 1)
        require_shared(storage.folder.path, peers)
        latest = self._latest_at_the_start()
        self._writer = Writer(storage.folder, peers, latest)
        self._examiner = Examiner(surveyor, peers)
        self._scoreboard = Scoreboard(storage.folder, peers, self._retention)
        self._prompts = Prompts(storage.folder.path, peers, seconds)
        settings = {"every": every, "every_seconds": seconds, "snapshot_every": snapshot_every}
        settings |= {**self._retention._asdict(), "check_finite": self._examiner.is_on}
        self._settings = settings
        peers.agree("a Checkpointer", {**settings, "the latest checkpoint": latest})
        self._snapshots: Snapshots | None = None
        if snapshot_every and cutter:
            self._snapshots = Snapshots(cutter, peers, str(storage.folder.path), os.environ)
        # The step of the snapshot that the run resumed from.
        self._snapshot: int | None = None
        self._given: int | None = None
        self._unsaved: Unsaved | None = None
        # Of the last step that `save` was given.
        self._notes = Notes()
        # Whether the last save is of a step that nothing later could stand in for.
        self._is_precious = False
        self._order: DataOrder | None = None
        self._order_is_binding = False
        self._closed = self._has_saved = False
        self._saver = loop.add_saver(
            peers,
            sync_point,
            data_starts=self._data_starts,
            save_to_stop=self._save_to_stop,
            raise_if_failed=self._writer.raise_if_failed,
        )

    def restore(
        self,
        initial: State,
        *,
        step: int | str | None = None,
        allow_data_change: bool = False,
        allow_cast: bool = False,
    ) -> tuple[State, int]:
        """The latest whole, finite state and the step after it, or else `initial` and 0.

        The state comes back laid out like `initial`, whatever mesh saved it. Unless they are
        allowed, a dtype that would change a value is refused, and so is data that then starts
        from that step in another order than the checkpoint's.

        A snapshot that is newer than the checkpoints takes their place, until the first `save`.
        An island that joins others gets their live state.

        `step` goes back to that checkpoint, or to the "best". The next `save` sets the later ones
        aside. A run goes back to a numbered step once, so the script may restart unchanged.
        """
        wanted, snapshots = checked_step(step), self._snapshots
        if wanted is not None and self._is_intact():
            self._write()
        newest, search = self._writer.newest(), self._new_search()
        search.begin(newest, wanted, once=not self._has_saved)
        if snapshots:
            snapshots.look(wants_one=not search.is_exact)
        if search.step is not None and search.notes.excused is None:
            self._examiner.starts_from(initial)  # Now, since a read may overwrite it.
        read = partial(self._storage.read, like=initial, allow_cast=allow_cast)
        rival = partial(snapshots.newer_than, initial, allow_cast) if snapshots else lambda _: None
        found = search.find(read, rival)
        whys = [snapshots.end_restore(found) if snapshots else "", search.explain(found)]
        why, left_behind = "; ".join(filter(None, whys[::-1])), search.left_behind(found)
        went_back = search.is_exact and isinstance(wanted, int) and not self._has_saved
        self._writer.resume_from(found.stored if found else None, left_behind, went_back=went_back)
        self._scoreboard.forget()
        self._snapshot = None
        if found or left_behind:
            self._given = self._unsaved = None
            self._notes = Notes()
        if found is None:
            self._examiner.require_finite(initial)
            self._examiner.starts_from(initial)
            self._loop.resumes("Nothing", 0, why, None)
            return initial, 0
        self._loop.resumes(found.origin, found.step + 1, why, found.order)
        self._order, self._order_is_binding = found.order, not allow_data_change
        excused = search.notes.excused
        if found.step != found.stored:
            self._snapshot, self._unsaved = found.step, Unsaved(found.step, found.held)
            excused = found.excused
        self._examiner.resumes(found.step, found.state, excused)
        return found.state, found.step + 1

    def save(self, step: int, state: Any, *, metric: Any = None, force: bool = False) -> bool:
        """Call it after every step. Returns whether a save was due, and has begun.

        `metric` is one number that rates this state. If it is among the best, the state is saved
        and kept. It may also come in a second call for the same step. `force` saves in any case.
        All hosts must pass the same.

        Once any host has had SIGTERM, it saves on all of them and raises `SystemExit(0)`.
        """
        step, is_scheduled, wants_a_snapshot = self._take_in(step, state, metric)
        is_precious = self._notes.lasting or self._scoreboard.is_among_best(step, self._notes)
        is_prompted = self._prompts.want_a_save()
        due = self._is_wanted(step, due=bool(force) or is_precious or is_prompted or is_scheduled)
        self._loop.stop_if_asked(self._saver)
        if self._unsaved is None:
            return False
        if self._snapshots:
            order = self._order
            if wants_a_snapshot:
                order = with_all_positions(order, self._peers)
            # A restart from a later snapshot would never make such a checkpoint again.
            may_count = not (is_precious or (self._is_precious and self._writer.is_writing))
            held, excused = self._unsaved.held, self._examiner.excused
            self._snapshots.offer(
                step, held, order, is_due=wants_a_snapshot, excused=excused, may_count=may_count
            )
        if due:
            self._write()
            self._is_precious = is_precious
        return due

    def wait(self) -> None:
        """Returns once any save that has begun is committed."""
        self._writer.wait()

    def best(self) -> Best | None:
        """The `step` and `metric` of the best checkpoint in the folder, if any has a metric."""
        self._writer.wait()
        return next(iter(ranked(self._storage.folder.all_notes())), None)

    def close(self) -> None:
        """Save the last step that `save` was given, and wait until it is committed."""
        if self._closed:
            return
        try:
            self._commit_the_last()
            if self._snapshots:
                self._snapshots.finish(is_finite=self._notes.finite is not False)
        finally:
            self._let_go()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            # The other hosts may be anywhere, so nothing that needs them may start.
            self._let_go()

    @property
    def _saved(self) -> int | None:
        return self._writer.saved

    @property
    def _resumed(self) -> int | None:
        return self._saved if self._snapshot is None else self._snapshot

    def _latest_at_the_start(self) -> int | None:
        return self._storage.folder.latest_step()

    def _new_search(self) -> Search:
        return Search(self._storage.folder, self._peers, wants_finite=self._examiner.is_on)

    def _is_wanted(self, step: int, *, due: bool) -> bool:
        return due

    def _judged(self, step: int, held: Any, packed: Any) -> Notes:
        """The notes of a checkpoint that is about to begin. The last one is committed."""
        return self._examiner.judge(step, held, packed, self._notes)

    def _take_in(self, step: int, state: Any, metric: Any) -> tuple[int, bool, bool]:
        """The step, and whether `every` and `snapshot_every` ask for it."""
        step = whole_number("step", operator.index(step), 0)
        self._require_later(step, may_repeat=metric is not None)
        self._writer.raise_if_failed()
        number = None if metric is None else as_number(metric)
        order = self._loop.was_trained(step)
        if order is not None:
            self._require_same_order(order)
            self._order, self._order_is_binding = order, False
        # A checkpoint that was due before the snapshot, and never committed, is made up for now.
        previous = self._saved if self._given is None else self._given
        last_trained = self._resumed if self._given is None else self._given
        if self._needs_holding(step):
            self._hold(step, state)
        elif self._given is None:  # The metric of the step that the run has resumed from.
            self._take_folder()
            self._notes, self._given = self._stored_notes(), step
        if step != self._given:
            self._notes = Notes(lasting=is_due(previous, step, self._retention.keep_every))
        self._given, self._has_saved = step, True
        if number is not None:
            self._score(step, number)
        is_scheduled = is_due(previous, step, self._every)
        return step, is_scheduled, is_due(last_trained, step, self._snapshot_every)

    def _needs_holding(self, step: int) -> bool:
        return step != self._saved

    def _take_folder(self) -> None:
        self._writer.take_folder()

    def _commit_the_last(self) -> None:
        if self._unsaved is not None and not self._is_intact():
            self._writer.wait()
            raise RuntimeError(
                f"the state of step {self._unsaved.step} was donated or overwritten, so it "
                "cannot be saved; call save() after every step, before leaving the loop"
            )
        self._write()
        self._writer.wait()

    def _let_go(self) -> None:
        if not self._closed:
            self._closed, self._unsaved = True, None
            self._loop.remove_saver(self._saver)
            self._prompts.close()
            if self._snapshots:
                self._snapshots.close()
            self._writer.close()

    def _is_intact(self) -> bool:
        return self._unsaved is None or self._storage.is_intact(self._unsaved.held)

    def _hold(self, step: int, state: Any) -> None:
        held = self._storage.hold(state)
        if self._given is None:
            # What would fail at the first checkpoint, perhaps hours from now, fails here.
            packed = pack_together(self._storage, self._peers, step, held)
            self._take_folder()
            self._examiner.first_save(step, state, held, packed, self._stored_notes)
        self._unsaved = Unsaved(step, held)

    def _stored_notes(self) -> Notes:
        if self._saved is None:
            return Notes()
        read = partial(self._storage.folder.step_notes, self._saved)
        return Notes(*first_host_does(self._peers, "the last checkpoint's notes", read))

    def _score(self, step: int, metric: float) -> None:
        self._notes = self._scoreboard.scored(step, self._notes, metric)
        if step == self._saved:
            self._writer.amend(step, self._notes)
            self._scoreboard.was_saved(step, self._notes)

    def _write(self) -> None:
        if self._unsaved is None:
            return
        with self._prompts.saving() as when_committed:
            self._writer.wait()
            step, held = self._unsaved
            packed = pack_together(self._storage, self._peers, step, held)
            self._notes = self._judged(step, held, packed)
            order = with_all_positions(self._order, self._peers)
            save = partial(self._storage.start_writing, step, packed, order)
            self._writer.start(step, self._notes, save, when_committed)
        self._scoreboard.was_saved(step, self._notes)
        self._unsaved = None

    def _save_to_stop(self) -> bool:
        # A state that the loop has donated or overwritten is gone. The next save() has a newer one.
        if not self._is_intact():
            return False
        self.close()
        if self._peers.leads:
            saved = "nothing to save" if self._saved is None else f"step {self._saved} saved"
            _log.warning("stopping on SIGTERM, with %s", saved)
        return True

    def _require_later(self, step: int, *, may_repeat: bool) -> None:
        if self._closed:
            raise RuntimeError("this Checkpointer is closed; call save() inside its `with` block")
        if self._given is not None:
            if step < self._given:
                raise ValueError(
                    f"save() was given step {step} after step {self._given}; count steps across "
                    "epochs, as a Loader with `epochs` does"
                )
        elif self._resumed is not None and step < self._resumed + (not may_repeat):
            holder = self._storage.folder.path if self._snapshot is None else "a snapshot"
            raise ValueError(
                f"save() was given step {step}, but {holder} "
                f"already holds step {self._resumed}; pass the step from restore() as start_step, "
                "or use another folder. To keep the best step, pass save() a metric"
            )

    def _require_same_order(self, order: DataOrder) -> None:
        if not (self._order_is_binding and self._order):
            return
        if changes := order_changes(self._order, order):
            raise ValueError(
                f"resuming after step {self._resumed} would repeat some rows and skip others: "
                f"{'; '.join(changes)}. Change it back, or pass restore() allow_data_change=True"
            )

    def _data_starts(self, order: DataOrder, step: int) -> None:
        # Data that starts elsewhere is for something else, such as evaluation.
        if step - 1 == self._resumed:
            self._require_same_order(order)
