"""Which entries of a checkpoint folder are checkpoints, and which of them may be removed.

Users keep their own things there too, so Orbax is never asked to tidy it: it takes every numbered
folder for its own, and in a bucket every folder without a commit file. A step is ours if it holds
our record of the data's order, or if we claimed it. A claim is the file `.spmd-writing-<step>`.
It is written before Orbax starts and removed after the commit, so it covers a save that is killed
before it has a record.
"""

from __future__ import annotations

import itertools
import json
import os
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from spmd.checkpoints.folder import occupied, step_named

_CLAIM = ".spmd-writing-"
# Orbax writes under this suffix and then renames, except on gs://, where it writes in place.
_DRAFT = ".orbax-checkpoint-tmp"
_COMMIT, _METADATA = "commit_success.txt", "_CHECKPOINT_METADATA"
_STATES, _DATA = ("state", f"state{_DRAFT}"), ("data", f"data{_DRAFT}")


class Folder:
    def __init__(self, directory: str) -> None:
        self.path = _open(directory)

    def latest_step(self) -> int | None:
        """It need not be ours: a damaged or foreign checkpoint is an error, not a fresh start."""
        return next(filter(self._is_checkpoint, self._newest_first()), None)

    def begin(self, step: int) -> None:
        """Only one host may call this, while no other is writing."""
        steps = self._newest_first()
        for unfinished in itertools.takewhile(lambda s: not self._is_checkpoint(s), steps):
            self._remove(unfinished)
        for place in self._places(step):
            if _holds_something(place):
                raise occupied(place)
        self._claim(step).write_text("")

    def finish(self, keep: int | None) -> None:
        """After a commit, removes the claims, and our checkpoints but for the last `keep`."""
        for entry in list(self.path.iterdir()):
            if entry.name.startswith(_CLAIM) and _step_of(entry.name) is not None:
                entry.unlink(missing_ok=True)
        if keep is None:
            return
        for step in self._newest_first():
            if keep == 0:
                self._remove(step)
            elif self._is_checkpoint(step) and _has_our_record(self.path / str(step)):
                keep -= 1

    def _newest_first(self) -> list[int]:
        steps = (
            {_step_of(entry.name) for entry in self.path.iterdir()} if self.path.exists() else ()
        )
        return sorted((step for step in steps if step is not None), reverse=True)

    def _places(self, step: int) -> list[Any]:
        return [self.path / str(step), self.path / f"{step}{_DRAFT}"]

    def _claim(self, step: int) -> Any:
        return self.path / f"{_CLAIM}{step}"

    def _is_checkpoint(self, step: int) -> bool:
        place = self.path / str(step)
        is_orbax = (place / _METADATA).exists() or (place / "state/_METADATA").exists()
        return is_orbax and bool(ocp.step.is_path_finalized(place))

    def _remove(self, step: int) -> None:
        """Whatever of this step is ours."""
        claimed = self._claim(step).exists()
        for place in self._places(step):
            if place.is_dir() and not _is_linked(place) and (claimed or _has_our_record(place)):
                _remove_our_files(place)
        if claimed:
            self._claim(step).unlink()


def _step_of(name: str) -> int | None:
    return step_named(name.removeprefix(_CLAIM).removesuffix(_DRAFT))


def _has_our_record(place: Any) -> bool:
    for data in _DATA:
        try:
            record = json.loads((place / data / "metadata").read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
            continue
        return isinstance(record, dict) and list(record) == ["order"]
    return False


def _is_linked(place: Any) -> bool:
    return any(map(os.path.islink, [place, *(place / name for name in _STATES + _DATA)]))


def _remove_our_files(place: Any) -> None:
    """In this order, what a kill leaves behind is still known to be ours."""
    for name in (_COMMIT, _METADATA):
        (place / name).unlink(missing_ok=True)
    for name in _STATES:
        _remove_tree(place / name)
    for data, name in itertools.product(_DATA, (_COMMIT, _METADATA, "metadata")):
        (place / data / name).unlink(missing_ok=True)
    for folder in [*(place / data for data in _DATA), place]:
        if not _holds_something(folder):
            _remove_tree(folder)


def _remove_tree(path: Any) -> None:
    # Twice, as Orbax does: where an empty object stands for a folder, the first may take only that.
    path.rmtree(missing_ok=True)
    path.rmtree(missing_ok=True)


def _holds_something(path: Any) -> bool:
    """False if there are only empty folders. A bucket may list a folder as an entry of itself."""
    if os.path.islink(path):
        return True
    if not path.is_dir():
        return bool(path.exists())
    return any(_holds_something(entry) for entry in path.iterdir() if entry != path)


def _open(directory: str) -> Any:
    try:
        return epath.Path(directory.removeprefix("file://"))
    except KeyError:
        raise ValueError(
            f"Orbax cannot open {directory}; use a folder, or a URL like gs://bucket/run"
        ) from None
