"""A Checkpointer on an island. All islands hold the state, and one of them writes it.

An ordinary `save` holds no round, so an exchange may go on beside it. What islands need to hear of
each other at every step goes with the script's own rounds, as a *note*.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from spmd.checkpoints.checkpointer import BaseCheckpointer, Rules, State, Unsaved
from spmd.checkpoints.islands import copies
from spmd.checkpoints.islands.company import Company
from spmd.checkpoints.islands.copies import Ledger
from spmd.checkpoints.notes import Notes
from spmd.checkpoints.retention import Best
from spmd.checkpoints.sharing import first_host_does
from spmd.checkpoints.snapshots.image import Cutter
from spmd.checkpoints.storage import Storage
from spmd.islands.current import current_islands, stages_for
from spmd.islands.diloco import DILOCO
from spmd.islands.parts import FinishedError, Gift, Handover
from spmd.loop.notice import SyncPoint
from spmd.loop.training import TrainingLoop
from spmd.peers.group import Peers, require_same

_log = logging.getLogger("spmd")

_ONLY_THE_FIRST = (
    "an island that returns is given the state of a script's first Checkpointer. Put all that is "
    "to be saved in one state, and read other folders with load_from() or read_checkpoint()"
)
_NO_EXCHANGE = (
    "the islands have exchanged nothing by step %d, so each has trained alone, and only island "
    "%d's state is saved. Unless that is meant, call mean_over_islands() or use DiLoCo"
)
_FINISHED_TOO_LATE = (
    "the last checkpoint, of step %d, has one island's weights from before DiLoCo's finish(). Call "
    "finish() before that step's save(), or save its result as step %d"
)


class IslandCheckpointer(BaseCheckpointer):
    """In a job without islands, or whose islands are stages, it adds nothing."""

    def __init__(
        self,
        storage: Storage,
        peers: Peers,
        loop: TrainingLoop,
        every: int | None,
        sync_point: SyncPoint | None,
        snapshot_every: int | None,
        cutter: Cutter,
        rules: Rules,
    ) -> None:
        islands = None if stages_for("a Checkpointer") else current_islands(peers)
        self._company: Company | None = None
        self._is_on_islands = islands is not None
        if islands is None:
            super().__init__(storage, peers, loop, every, sync_point, snapshot_every, cutter, rules)
            return
        if loop.has_a_saver:
            raise RuntimeError(f"two Checkpointers cannot be open on islands: {_ONLY_THE_FIRST}")
        # A framework's service cannot tell of a SIGTERM to a script that waits for an island.
        super().__init__(storage, peers, loop, every, None, snapshot_every, None, rules)
        self._cutter = cutter
        # The last step for which a checkpoint was due, whoever has written it.
        self._owed = -1
        self._best_step: int | None = None
        self._has_warned = False
        self._finishes_saved = DILOCO.finishes
        if loop.savers_added == 1:
            self._company = Company(islands, peers, self._writer, storage, cutter, self._saver)
            islands.leave_when(self._company.ends_a_wait, self._leave_a_wait)

    def restore(
        self,
        initial: State,
        *,
        step: int | str | None = None,
        allow_data_change: bool = False,
        allow_cast: bool = False,
    ) -> tuple[State, int]:
        options = {"allow_data_change": allow_data_change, "allow_cast": allow_cast}
        if (company := self._company) is None:
            return super().restore(initial, step=step, **options)
        if handover := self._enter(company):
            state, start = self._take_over(company, handover, initial, **options)
        else:
            if self._has_saved:
                company.scribe.does("a restore", partial(self._settle, writes=step is not None))
                self._unsaved = None
            state, start = super().restore(initial, step=step, **options)
            self._owed, self._best_step = -1, None
            company.sets_out(start, state, self._order)
        company.give_with(partial(self._gift, company))
        return state, start

    def save(self, step: int, state: Any, *, metric: Any = None, force: bool = False) -> bool:
        if not self._is_on_islands:
            return super().save(step, state, metric=metric, force=force)
        if (company := self._company) is None:
            raise RuntimeError(f"on islands a second Checkpointer cannot save: {_ONLY_THE_FIRST}")
        if not self._closed and self._enter(company):
            raise RuntimeError(
                "the other islands have trained without this one, which can take their state only "
                "from restore(); call that before the first step"
            )
        if company.scribe.is_alone and not self._closed:  # The others have finished.
            company.trains_alone()
            return False
        step, is_scheduled, wants_a_copy = self._take_in(step, state, metric)
        order = company.hear(self._order)
        company.check_newcomers(step, state)
        if self._unsaved is not None:
            company.has_trained(step, state, self._unsaved.held, order, keeps=wants_a_copy)
        is_precious = self._notes.lasting or self._best_step == step
        was_due = self._owed == step or self._unsaved is None
        self._finishes_saved = self._finishes_saved if was_due else DILOCO.finishes
        due = (bool(force) or is_precious or is_scheduled) and not was_due
        self._order, self._owed = order, step if due else self._owed
        self._loop.stop_if_asked(self._saver)
        if due:
            self._warn_if_apart(company, step)
        if due and is_precious:
            # No later step can stand in for it, so all keep it until it is safe.
            company.scribe.does(f"the commit of step {step}", self._settle)
        elif company.scribe.writes:
            self._write_if_wanted(company)
        give = partial(company.give_with, partial(self._gift, company))
        self._loop.between_steps(self._saver, step, give)
        return due

    def wait(self) -> None:
        self._once_committed("checkpoints.wait()", super().wait)

    def best(self) -> Best | None:
        best = self._once_committed("checkpoints.best()", super().best)
        return best and Best(*best)

    def _once_committed(self, topic: str, work: Callable[[], Any]) -> Any:
        def settled() -> Any:
            self._catch_up(company)
            self._settle(writes=self._is_owed())
            return work()

        if self._company is None or self._closed or not self._has_saved:
            return work()
        company = self._company
        return company.scribe.does(topic, settled)

    def _enter(self, company: Company) -> Handover | None:
        try:
            return company.enter(self._settings)
        except FinishedError as error:
            if self._peers.leads:
                _log.warning("%s. It reads their last checkpoint, and its means are its own", error)
            return None

    def _gift(self, company: Company) -> Gift | None:
        left_behind, went_back = self._writer.to_clear
        ledger = Ledger(
            writer=company.scribe.island,
            term=company.scribe.term,
            settings={name: str(value) for name, value in self._settings.items()},
            likeness=company.likeness,
            given=self._given,
            has_saved=self._has_saved,
            owed=self._owed,
            saved=self._saved,
            left_behind=list(left_behind.items()),
            went_back=went_back,
            notes=self._notes,
            excused=self._examiner.excused,
        )
        return company.gift(ledger)

    def _take_over(
        self,
        company: Company,
        handover: Handover,
        initial: State,
        *,
        allow_data_change: bool,
        allow_cast: bool,
    ) -> tuple[State, int]:
        """From here on it must choose as the donor does, so it takes all that choices rest on."""
        ledger, step, donor = Ledger(*handover.extras), handover.step, f"island {handover.donor}"
        ours = {name: str(value) for name, value in self._settings.items()}
        require_same({donor: ledger.settings, "this island": ours})
        company.scribe.join(ledger.writer, ledger.term)
        self._writer.resume_from(ledger.saved, dict(ledger.left_behind), went_back=ledger.went_back)
        self._given, self._has_saved = ledger.given, ledger.has_saved
        self._owed, self._notes = ledger.owed, Notes(*ledger.notes)
        self._examiner.excused = ledger.excused
        if step < 0:
            self._examiner.starts_from(initial)
            company.joins_at_the_start(initial, ledger.likeness, donor)
            self._loop.resumes("Nothing", 0, "", None)
            return initial, 0
        body, source = handover.buffers[copies.BODY], f"the state of {donor}"
        (state, held), order = copies.load(
            self._cutter, self._peers, body, initial, source, allow_cast=allow_cast
        )
        self._loop.resumes("Island", step + 1, "", order)
        self._order, self._order_is_binding = order, not allow_data_change
        if self._given is not None:
            self._snapshot, self._unsaved = step, Unsaved(step, held)
        company.joins(step, held, order, is_new=True)
        return state, step + 1

    def _latest_at_the_start(self) -> int | None:
        if not self._is_on_islands:
            return super()._latest_at_the_start()
        look = self._storage.folder.latest_step  # Another island may be saving.
        latest: int | None = first_host_does(self._peers, "the latest checkpoint", look)
        return latest

    def _needs_holding(self, step: int) -> bool:
        # What the writer has saved must make no difference between islands.
        is_under_way = self._company is not None and self._given is not None
        return is_under_way or super()._needs_holding(step)

    def _take_folder(self) -> None:
        if (company := self._company) is None:
            super()._take_folder()
            return

        def clear_the_way() -> None:
            company.scribe.take_folder()
            self._writer.take_folder()

        # Until all know that the way is clear, nothing is saved, so an heir may clear it again.
        company.scribe.does("the first save", clear_the_way)
        self._writer.resume_from(self._saved, {}, went_back=False)

    def _score(self, step: int, metric: float) -> None:
        if (company := self._company) is None:
            super()._score(step, metric)
            return

        def judge() -> tuple[Notes, bool]:
            company.scribe.take_folder()
            BaseCheckpointer._score(self, step, metric)
            return self._notes, self._scoreboard.is_among_best(step, self._notes)

        notes, is_among_best = company.scribe.does(f"the metric of step {step}", judge)
        self._notes, self._best_step = Notes(*notes), step if is_among_best else None

    def _is_owed(self) -> bool:
        return self._owed > (-1 if self._saved is None else self._saved)

    def _write_if_wanted(self, company: Company) -> None:
        """An heir makes up for a checkpoint that was due, and that the last writer left undone."""
        self._catch_up(company)
        is_asked = company.is_newly_left() | self._prompts.want_a_save()
        if is_asked or (self._is_owed() and self._writer.is_settled()):
            self._write()

    def _settle(self, *, writes: bool = True) -> None:
        if writes and self._is_intact():
            self._write()
        self._writer.wait()

    def _write(self) -> None:
        if (company := self._company) is None:
            super()._write()
        elif company.scribe.writes:
            self._catch_up(company)
            super()._write()

    def _catch_up(self, company: Company) -> None:
        """On the writer. The last one may have saved this step, or in DiLoCo a later one."""
        if self._unsaved is not None:
            company.scribe.take_folder()
            if self._saved is not None and self._saved >= self._unsaved.step:
                self._unsaved = None

    def _commit_the_last(self) -> None:
        if (company := self._company) is None or company.scribe.is_alone:
            super()._commit_the_last()
        elif self._given is not None:

            def commit() -> None:
                self._catch_up(company)
                BaseCheckpointer._commit_the_last(self)

            self._warn_if_apart(company, self._given)
            if self._finishes_saved != DILOCO.finishes and self._peers.leads:
                _log.warning(_FINISHED_TOO_LATE, self._given, self._given + 1)
            company.scribe.does(f"the last save, of step {self._given}", commit)

    def _warn_if_apart(self, company: Company, step: int) -> None:
        if not (company.has_exchanged or self._has_warned) and company.scribe.writes:
            self._has_warned = True
            if self._peers.leads:
                _log.warning(_NO_EXCHANGE, step, company.scribe.island)

    def _save_to_stop(self) -> bool:
        if (company := self._company) is None:
            return super()._save_to_stop()
        if not company.may_stop(is_intact=self._is_intact()):
            return False
        self._stop(company)
        return True

    def _leave_a_wait(self) -> None:
        if self._company is not None and not self._closed:
            self._company.scribe.go_alone()
            self._stop(self._company)
        self._loop.tell_of_a_stop()

    def _stop(self, company: Company) -> None:
        if not company.scribe.writes:
            self._let_go()
            return
        self._catch_up(company)
        if self._unsaved is not None and self._peers.any("a stop", not self._is_intact()):
            self._unsaved, self._order = company.from_the_copy(self._unsaved.step)
            self._notes = Notes()
        super()._save_to_stop()

    def _let_go(self) -> None:
        if self._company is not None and not self._closed:
            self._company.close()
        super()._let_go()
