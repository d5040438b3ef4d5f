"""Which entries of a checkpoint folder are checkpoints, and which of them may be removed.

Users keep their own things there too, so Orbax is never asked to tidy it: it takes every numbered
folder for its own, and in a bucket every folder without a commit file. A step is ours if it holds
our record of the data's order, or if we claimed it. A claim is the file `.spmd-writing-<step>`.
It is there while a step is being written or removed, so it covers a step that has no record.
"""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from etils import epath
from etils.epath.backend import fsspec_backend

from spmd.checkpoints.folder import StepFolder, newest_first, occupied
from spmd.checkpoints.notes import NOTES, NOTES_DRAFT
from spmd.checkpoints.retention import Retention

_CLAIM = ".spmd-writing-"
# Release 0.1.0 wrote under this suffix and then renamed, except on gs://.
_DRAFT = ".orbax-checkpoint-tmp"
_COMMIT, _METADATA = "commit_success.txt", "_CHECKPOINT_METADATA"
_STATES, _DATA = ("state", f"state{_DRAFT}"), ("data", f"data{_DRAFT}")
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class Folder(StepFolder):
    mark = "data/metadata"

    def __init__(self, directory: str, retention: Retention | None = None) -> None:
        self.path, self._retention = _open(directory), retention or Retention()

    def is_committed(self, step: int, beside: set[str]) -> bool:
        place = self.place(step)
        names = self.names(place)
        if _METADATA not in names and "_METADATA" not in self.names(place / "state"):
            return False
        # Some versions of Orbax commit by a rename alone.
        return _COMMIT in names or not (self.is_bucket or self._claim(step).name in beside)

    def looks_ours(self, step: int) -> bool:
        place = self.place(step)
        if (record := _record(place)) is not None:
            return _is_our_record(record)
        try:
            leaves = json.loads((place / "state/_METADATA").read_bytes())["tree_metadata"]
        except ValueError:  # A loss of power may empty every file.
            return "metadata" in self.names(place / "data")
        except (*_ABSENT, KeyError):
            return False
        is_our_tree = all(name.startswith(("('state',", "('leaves',")) for name in leaves)
        return is_our_tree and "data" in self.names(place)

    def begin(self, step: int, last: int | None) -> None:
        names = self.names(self.path)
        for other in _steps_among(names):
            is_suspect = last is None or other > last or self._claim(other).name in names
            if is_suspect and not self.is_committed(other, names):
                self._remove(other, names)
        if self.holds_something(place := self.place(step)):
            raise occupied(place)
        self._claim(step).write_text("")

    def finish(self, step: int) -> None:
        names = self.names(self.path)
        for other in _steps_among(names):
            if self._claim(other).name in names and self.is_committed(other, names):
                self._claim(other).unlink(missing_ok=True)
                names.remove(self._claim(other).name)
        if self._retention.keep is None:
            return
        steps = [other for other in _steps_among(names) if other <= step]
        committed = (other for other in steps if self.is_committed(other, names))
        ours = (other for other in committed if _is_our_record(_record(self.place(other))))
        kept = self.kept(self._retention, ours)
        for other in steps:
            if other != step and other not in kept:
                self._remove(other, names)

    def list_bucket(self, place: Any) -> Iterable[str]:
        with suppress(ImportError):  # Where etils has no fsspec, it has no cache either.
            fsspec_backend.fs(place).invalidate_cache(str(place))
        # A bucket may list a folder as an entry of itself.
        return [entry.name for entry in place.iterdir() if entry != place]

    def move_in_bucket(self, place: Any, target: Any) -> None:
        if place.is_dir():
            place.rename(target)
        else:  # etils will not rename into a folder that holds nothing yet.
            place.copy(target, overwrite=True)
            place.unlink()

    def _claim(self, step: int) -> Any:
        return self.path / f"{_CLAIM}{step}"

    def _remove(self, step: int, names: set[str]) -> None:
        """Whatever of this step is ours. `names` is what the folder holds."""
        claim = self._claim(step)
        was_claimed = claim.name in names
        ours = [
            place
            for place in (self.place(step), self.path / f"{step}{_DRAFT}")
            if place.name in names and place.is_dir() and not _is_linked(place)
            if was_claimed or _is_our_record(_record(place))
        ]
        if ours and not was_claimed:
            claim.write_text("")
        for place in ours:
            self._remove_our_files(place)
        if ours or was_claimed:
            claim.unlink(missing_ok=True)

    def _remove_our_files(self, place: Any) -> None:
        for name in (_COMMIT, _METADATA, NOTES, NOTES_DRAFT):
            (place / name).unlink(missing_ok=True)
        for name in _STATES:
            _remove_tree(place / name)
        for data, name in itertools.product(_DATA, (_COMMIT, _METADATA, "metadata")):
            (place / data / name).unlink(missing_ok=True)
        for folder in [*(place / data for data in _DATA), place]:
            if not self.holds_something(folder):
                _remove_tree(folder)


def _steps_among(names: Iterable[str]) -> list[int]:
    return newest_first(name.removeprefix(_CLAIM).removesuffix(_DRAFT) for name in names)


def _record(place: Any) -> Any:
    """None if it is missing or cut short."""
    for data in _DATA:
        with suppress(*_ABSENT, ValueError):
            return json.loads((place / data / "metadata").read_bytes())
    return None


def _is_our_record(record: Any) -> bool:
    return isinstance(record, dict) and set(record) - {"values"} == {"order"}


def _is_linked(place: Any) -> bool:
    return any(map(os.path.islink, [place, *(place / name for name in _STATES + _DATA)]))


def _remove_tree(path: Any) -> None:
    # Twice, as Orbax does: where an empty object stands for a folder, the first may take only that.
    path.rmtree(missing_ok=True)
    path.rmtree(missing_ok=True)


def _open(directory: str) -> Any:
    try:
        return epath.Path(directory.removeprefix("file://"))
    except KeyError:
        raise ValueError(
            f"Orbax cannot open {directory}; use a folder, or a URL like gs://bucket/run"
        ) from None
