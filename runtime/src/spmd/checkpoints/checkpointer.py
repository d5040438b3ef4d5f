"""The rules of a Checkpointer. Every choice here comes out the same on all hosts."""

from __future__ import annotations

import logging
import operator
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from spmd.arguments import whole_number, whole_number_or_none
from spmd.checkpoints.folder import StepFolder
from spmd.checkpoints.leaves import require_same_everywhere
from spmd.checkpoints.reading import Read, newest_whole
from spmd.checkpoints.sharing import require_shared
from spmd.checkpoints.snapshots.image import Cutter
from spmd.checkpoints.snapshots.keeper import Snapshots
from spmd.checkpoints.writer import Team, Writer
from spmd.loop.notice import SyncPoint
from spmd.loop.orders import order_changes
from spmd.loop.positions import with_all_positions
from spmd.loop.steps import DataOrder
from spmd.loop.training import TrainingLoop
from spmd.peers.group import Peers

_log = logging.getLogger("spmd")

State = TypeVar("State")
Self = TypeVar("Self", bound="BaseCheckpointer")


class Storage(Protocol):
    """A framework's checkpoints in one folder. All hosts make the same calls."""

    @property
    def folder(self) -> StepFolder: ...

    def read(self, step: int, like: Any, allow_cast: bool) -> Read:
        """It must wait for no other host. Raises DamageError, but never for a passing error."""

    def hold(self, state: Any) -> Any:
        """A cheap handle on the state as it is now, in case it has to be saved later."""

    def is_intact(self, held: Any) -> bool:
        """False once the program has overwritten or freed what `hold` was given."""

    def pack(self, held: Any) -> Any:
        """The state as it will be stored. Raises, with the leaf's name, if it cannot be."""

    def fingerprints(self, packed: Any) -> dict[str, str]:
        """By name, of each leaf that a host has its own copy of, and of the others' shapes."""

    def start_writing(
        self, step: int, packed: Any, order: DataOrder | None, team: Team
    ) -> Callable[[], None]:
        """Returns what is left to do in the background."""


class _Unsaved(NamedTuple):
    step: int
    held: Any


def _is_due(previous: int | None, step: int, every: int) -> bool:
    """Whether an interval has ended since the last call. A loop may skip the step that ends one."""
    return (step + 1) // every > (0 if previous is None else (previous + 1) // every)


class BaseCheckpointer:
    """A framework's Checkpointer supplies the storage, and documents the arguments."""

    def __init__(
        self,
        storage: Storage,
        peers: Peers,
        loop: TrainingLoop,
        every: int,
        sync_point: SyncPoint | None = None,
        snapshot_every: int | None = None,
        cutter: Cutter | None = None,
    ) -> None:
        self._storage, self._peers, self._loop = storage, peers, loop
        self._every = whole_number("every", every, 1)
        self._snapshot_every = whole_number_or_none("snapshot_every", snapshot_every, 1)
        require_shared(storage.folder.path, peers)
        latest = storage.folder.latest_step()
        self._writer = Writer(storage.folder, peers, latest)
        settings = {"every": every, "snapshot_every": snapshot_every}
        peers.agree("a Checkpointer", {**settings, "the latest checkpoint": latest})
        self._snapshots: Snapshots | None = None
        if snapshot_every and cutter:
            self._snapshots = Snapshots(cutter, peers, str(storage.folder.path), os.environ)
        # The step of the snapshot that the run resumed from.
        self._snapshot: int | None = None
        self._given: int | None = None
        self._unsaved: _Unsaved | None = None
        self._order: DataOrder | None = None
        self._order_is_binding = False
        self._closed = False
        self._saver = loop.add_saver(
            peers,
            sync_point,
            data_starts=self._data_starts,
            save_to_stop=self._save_to_stop,
            raise_if_failed=self._writer.raise_if_failed,
        )

    def restore(
        self, initial: State, *, allow_data_change: bool = False, allow_cast: bool = False
    ) -> tuple[State, int]:
        """The latest whole state and the step after it, or `initial` and 0 if none was saved.

        The state comes back laid out like `initial`, whatever mesh saved it. Unless they are
        allowed, a dtype that would change a value is refused, and so is data that then starts
        from that step in another order than the checkpoint's.

        A snapshot that is newer than the checkpoints takes their place, until the first `save`.
        """
        newest, snapshots = self._writer.newest(), self._snapshots
        if snapshots:
            snapshots.look()
        read = partial(self._storage.read, like=initial, allow_cast=allow_cast)
        rival = partial(snapshots.newer_than, initial, allow_cast) if snapshots else lambda _: None
        found = newest_whole(self._storage.folder, self._peers, newest, read, rival)
        why = snapshots.end_restore(found) if snapshots else ""
        self._snapshot = None
        if found is None:
            self._loop.resumes("Nothing", 0, why, None)
            return initial, 0
        self._loop.resumes(found.origin, found.step + 1, why, found.order)
        self._writer.resume_from(found.stored, list(found.damaged))
        self._order, self._order_is_binding = found.order, not allow_data_change
        self._given = self._unsaved = None
        if found.step != found.stored:
            self._snapshot, self._unsaved = found.step, _Unsaved(found.step, found.held)
        return found.state, found.step + 1

    def save(self, step: int, state: Any) -> bool:
        """Call it after every step. Returns whether a save was due, and has begun.

        Once any host has had SIGTERM, it saves on all of them and raises `SystemExit(0)`.
        """
        step = whole_number("step", operator.index(step), 0)
        self._require_later(step)
        self._writer.raise_if_failed()
        order = self._loop.was_trained(step)
        if order is not None:
            self._require_same_order(order)
            self._order, self._order_is_binding = order, False
        # A checkpoint that was due before the snapshot, and never committed, is made up for now.
        previous = self._saved if self._given is None else self._given
        last_trained = self._resumed if self._given is None else self._given
        if step != self._saved:
            unsaved = _Unsaved(step, self._storage.hold(state))
            if self._given is None:
                # What would fail at the first checkpoint, perhaps hours from now, fails here.
                self._pack(unsaved)
                self._writer.take_folder()
            self._unsaved = unsaved
        self._given = step
        due = _is_due(previous, step, self._every)
        self._loop.stop_if_asked(self._saver)
        if self._snapshots and self._snapshot_every and self._unsaved:
            wanted = _is_due(last_trained, step, self._snapshot_every)
            order = with_all_positions(self._order, self._peers) if wanted else self._order
            self._snapshots.offer(step, self._unsaved.held, order, is_due=wanted)
        if due:
            self._write()
        return due

    def close(self) -> None:
        """Save the last step that `save` was given, and wait until it is committed."""
        if self._closed:
            return
        try:
            if self._unsaved is not None and not self._storage.is_intact(self._unsaved.held):
                self._writer.wait()
                raise RuntimeError(
                    f"the state of step {self._unsaved.step} was donated or overwritten, so it "
                    "cannot be saved; call save() after every step, before leaving the loop"
                )
            self._write()
            self._writer.wait()
            if self._snapshots:
                self._snapshots.finish()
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

    def _let_go(self) -> None:
        if not self._closed:
            self._closed, self._unsaved = True, None
            self._loop.remove_saver(self._saver)
            if self._snapshots:
                self._snapshots.close()
            self._writer.close()

    def _write(self) -> None:
        if self._unsaved is not None:
            self._writer.wait()
            step, packed = self._unsaved.step, self._pack(self._unsaved)
            order = with_all_positions(self._order, self._peers)
            self._writer.start(step, partial(self._storage.start_writing, step, packed, order))
            self._unsaved = None

    def _pack(self, unsaved: _Unsaved) -> Any:
        packed, fingerprints, raised = None, {}, None
        try:
            packed = self._storage.pack(unsaved.held)
            if len(self._peers.members) > 1:
                fingerprints = self._storage.fingerprints(packed)
        except Exception as error:
            raised = error
        require_same_everywhere(self._peers, unsaved.step, fingerprints, raised)
        return packed

    def _save_to_stop(self) -> bool:
        # A state that the loop has donated or overwritten is gone. The next save() has a newer one.
        if self._unsaved and not self._storage.is_intact(self._unsaved.held):
            return False
        self.close()
        if self._peers.leads:
            saved = "nothing to save" if self._saved is None else f"step {self._saved} saved"
            _log.warning("stopping on SIGTERM, with %s", saved)
        return True

    def _require_later(self, step: int) -> None:
        if self._closed:
            raise RuntimeError("this Checkpointer is closed; call save() inside its `with` block")
        if self._given is not None:
            if step < self._given:
                raise ValueError(
                    f"save() was given step {step} after step {self._given}; count steps across "
                    "epochs, as a Loader with `epochs` does"
                )
        elif self._resumed is not None and step <= self._resumed:
            holder = self._storage.folder.path if self._snapshot is None else "a snapshot"
            raise ValueError(
                f"save() was given step {step}, but {holder} "
                f"already holds step {self._resumed}; pass the step from restore() as start_step, "
                "or use another folder"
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
