"""A Checkpointer on a stage. Each writes its own state, and a step counts once all have it.

Two rules leave the stages a step in common, whenever one is killed. None begins a checkpoint until
all have committed the last, and none lets a checkpoint push out an older one until then.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spmd.checkpoints.checkpointer import Rules
from spmd.checkpoints.folder import StepFolder
from spmd.checkpoints.islands.checkpointer import IslandCheckpointer
from spmd.checkpoints.notes import Notes
from spmd.checkpoints.prompts import Prompts
from spmd.checkpoints.reading import DamageError, Found, Read
from spmd.checkpoints.resuming import Search
from spmd.checkpoints.retention import Best
from spmd.checkpoints.sharing import first_host_does
from spmd.checkpoints.snapshots.image import Cutter
from spmd.checkpoints.stages.common import (
    common_steps,
    folder_of_stage,
    names_in_use,
    require_same_stages,
)
from spmd.checkpoints.storage import Storage
from spmd.islands.current import current_stages, has_a_pipeline
from spmd.islands.stages import Stages, require_alike
from spmd.loop.notice import SignalNotice
from spmd.loop.training import TrainingLoop
from spmd.peers.group import Peers
from spmd.wording import name_some


def own_directory(directory: str) -> str:
    stages = current_stages()
    return folder_of_stage(directory, stages.index, stages.count) if stages else directory


class StageCheckpointer(IslandCheckpointer):
    """Unless the script has made a Pipeline, it adds nothing."""

    def __init__(
        self,
        storage: Storage,
        peers: Peers,
        loop: TrainingLoop,
        every: int | None,
        snapshot_every: int | None,
        cutter: Cutter,
        rules: Rules,
    ) -> None:
        self._stages = stages = current_stages()
        self._all_stop = False
        if stages:
            _require_fit(stages, snapshot_every)
        if has_a_pipeline():
            _require_same_stages(stages, storage.folder, peers)
        super().__init__(storage, peers, loop, every, None, snapshot_every, cutter, rules)
        if stages:
            storage.folder.counts_up_to, stages.stopper = -1, self
            if stages.index == 0:
                self._prompts = Prompts(storage.folder.path.parent, peers, rules.every_seconds)
            stages.agree("a Checkpointer", self._settings)

    def wait(self) -> None:
        super().wait()
        if self._stages and not self._closed:
            self._await_all(self._stages, "checkpoints.wait()")

    def best(self) -> Best | None:
        best = super().best()
        if self._stages and not self._closed:
            best = self._stages.share("checkpoints.best()", best)[0]
        return best and Best(*best)

    def has_had_sigterm(self) -> bool:
        notice = self._saver.notice
        return self._saver.must_stop or (isinstance(notice, SignalNotice) and notice.is_caught)

    def stop_with_the_others(self) -> None:
        self._all_stop = self._saver.must_stop = True

    def leave_unsaved(self) -> None:
        self._let_go()
        self._loop.tell_of_a_stop()

    def _new_search(self) -> Search:
        if not (stages := self._stages):
            return super()._new_search()
        folder = self._storage.folder
        folder.counts_up_to = -1
        own = first_host_does(self._peers, "this stage's steps", lambda: list(folder.committed()))
        return _Search(stages, folder, own, self._peers, wants_finite=self._examiner.is_on)

    def _is_wanted(self, step: int, *, due: bool) -> bool:
        if not self._stages:
            return due
        settings = {"the step that is saved": str(step), "its metric": str(self._notes.metric)}
        said = self._stages.share("checkpoints.save()", [settings, due])
        require_alike([theirs for theirs, _ in said])
        return any(is_due for _, is_due in said)

    def _judged(self, step: int, held: Any, packed: Any) -> Notes:
        """All get the same verdict, so all keep the same steps."""
        notes = super()._judged(step, held, packed)
        if not self._stages:
            return notes
        faults = self._stages.share(f"the start of checkpoint {step}", notes.fault)
        self._storage.folder.counts_up_to = step - 1
        named = [f"{fault} of stage {stage}" for stage, fault in enumerate(faults) if fault]
        return notes._replace(finite=False, fault=named[0]) if named else notes

    def _commit_the_last(self) -> None:
        super()._commit_the_last()
        if self._stages:
            self._await_all(self._stages, "the end of a Checkpointer")

    def _await_all(self, stages: Stages, topic: str) -> None:
        stages.share(topic, None)
        if self._given is not None and (step := self._saved) is not None:
            folder = self._storage.folder
            folder.counts_up_to = step
            first_host_does(self._peers, "the removal of old steps", lambda: folder.finish(step))

    def _save_to_stop(self) -> bool:
        if stages := self._stages:
            is_time = self._all_stop and all(stages.share("a stop on SIGTERM", self._is_intact()))
            if not is_time:
                return False
        return super()._save_to_stop()

    def _let_go(self) -> None:
        if self._stages and not self._closed:
            self._stages.stopper = None
        super()._let_go()


def _require_fit(stages: Stages, snapshots: int | None) -> None:
    if snapshots is not None:
        raise ValueError(
            f"snapshot_every is {snapshots}, but the stages of a Pipeline resume only from "
            "checkpoints; leave it out, and lower `every` to lose fewer steps"
        )
    if stages.stopper is not None:
        raise RuntimeError(
            "two Checkpointers cannot be open on the stages of a Pipeline; put all that is to be "
            "saved in one state"
        )


def _require_same_stages(stages: Stages | None, folder: StepFolder, peers: Peers) -> None:
    given, count = (folder.path.parent, stages.count) if stages else (folder.path, 1)
    names = first_host_does(peers, "the stages' folders", lambda: names_in_use(folder, given))
    require_same_stages(given, names, count)


class _Search(Search):
    """It sees only the steps that all stages have, and takes none that is damaged on any."""

    def __init__(
        self,
        stages: Stages,
        folder: StepFolder,
        own: list[int],
        peers: Peers,
        *,
        wants_finite: bool,
    ) -> None:
        self._stages, self._steps_of_stage = stages, stages.share("checkpoints.restore()", own)
        self._common = common_steps(self._steps_of_stage)
        super().__init__(folder.with_only(self._common), peers, wants_finite=wants_finite)

    def begin(self, latest: int | None, wanted: int | str | None, *, once: bool) -> None:
        super().begin(max(self._common, default=None), wanted, once=once)
        self._stages.agree("a restore", {"the step to restore": self.step})

    def left_behind(self, found: Found | None) -> dict[int, str]:
        own = self._steps_of_stage[self._stages.index]
        later = (step for step in own if found is None or step > found.step)
        return {**dict.fromkeys(later, "incomplete"), **super().left_behind(found)}

    def explain(self, found: Found | None) -> str:
        why, newest = super().explain(found), max(set().union(*self._steps_of_stage), default=None)
        lacking = [f"stage {i}" for i, own in enumerate(self._steps_of_stage) if newest not in own]
        if newest is None or not lacking or self.is_exact:
            return why
        missing = f"checkpoint {newest} is missing from the folder of {name_some(lacking)}"
        start = f"Resuming from step {found.step}" if found else "Starting over"
        self._say(f"{missing}, so it does not count. {start}")
        return "; ".join(filter(None, [missing, why]))

    def _read(self, step: int, read: Callable[[int], Read]) -> Found:
        damage = ""
        try:
            found = super()._read(step, read)
        except DamageError as error:
            damage = f"on stage {self._stages.index}, {error}"
        if damages := "; ".join(filter(None, self._stages.share(f"checkpoint {step}", damage))):
            raise DamageError(damages)
        return found

    def _before(self, step: int) -> int | None:
        before = super()._before(step)
        self._stages.agree("a restore", {"the step to restore": before})
        return before
