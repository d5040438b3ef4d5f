"""Checkpoints in a folder or bucket. The layout is a stored format.

`<step>/outline.pt` is the nested state with hollow tensors. It is made first, and marks the step's
folder as ours. `<step>/tensors` is a torch.distributed.checkpoint, by dotted name.
`<step>/commit.json` comes last, and a step without it does not exist. No folder is ever renamed,
since a bucket cannot do that at once.
"""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from spmd.checkpoints.folder import StepFolder, newest_first, occupied
from spmd.checkpoints.notes import NOTES, NOTES_DRAFT
from spmd.checkpoints.reading import DamageError
from spmd.checkpoints.retention import Retention
from spmd.torch import _outline

_OUTLINE, _TENSORS, _COMMIT, _DRAFT = "outline.pt", "tensors", "commit.json", "commit.tmp"


class Folder(StepFolder):
    mark = _OUTLINE

    def __init__(self, directory: str, retention: Retention | None = None) -> None:
        self.path, self._retention = _open(directory), retention or Retention()

    def tensors(self, step: int) -> Any:
        return self.place(step) / _TENSORS

    def outline(self, step: int) -> Any:
        encoded = self.contents(self.place(step) / _OUTLINE)
        if not _outline.is_whole_archive(encoded):
            raise DamageError(f"{_OUTLINE} is cut short or garbled")
        return _outline.decode(encoded)

    def notes(self, step: int) -> Any:
        text = self.contents(self.place(step) / _COMMIT)
        try:
            return json.loads(text)
        except ValueError:
            raise DamageError(f"{_COMMIT} is cut short or garbled") from None

    def contents(self, file: Any) -> bytes:
        try:
            return bytes(file.read_bytes())
        except FileNotFoundError:
            raise DamageError(f"{file.name} is missing") from None

    def is_committed(self, step: int, beside: set[str]) -> bool:
        return _COMMIT in self.names(self.place(step))

    def looks_ours(self, step: int) -> bool:
        return bool({_OUTLINE, _TENSORS} & self.names(self.place(step)))

    def begin(self, step: int, last: int | None) -> None:
        for other, names in self._ours():
            if _COMMIT not in names:
                self._remove(other)
        if self.holds_something(place := self.place(step)):
            raise occupied(place)
        place.mkdir(exist_ok=True)
        (place / _OUTLINE).write_bytes(b"")

    def commit(self, step: int, outline: bytes, notes: Any) -> None:
        place = self.place(step)
        for name, data in [(_OUTLINE, outline), (_DRAFT, json.dumps(notes).encode())]:
            with (place / name).open("wb") as file:
                self.write_through(file, data)
        (place / _DRAFT).rename(place / _COMMIT)

    def finish(self, step: int) -> None:
        if self._retention.keep is not None:
            steps = [other for other, names in self._ours() if _COMMIT in names and other <= step]
            for old in sorted(set(steps) - self.kept(self._retention, steps)):
                self._remove(old)

    def list_bucket(self, place: Any) -> Iterable[str]:
        # UPath's own `iterdir` takes an error for an empty folder.
        paths = {path.rstrip("/") for path in place.fs.ls(place.path, detail=False)}
        return [posixpath.basename(path) for path in paths - {place.path.rstrip("/")}]

    def move_in_bucket(self, place: Any, target: Any) -> None:
        place.fs.mv(place.path, target.path, recursive=True)

    def _ours(self) -> list[tuple[int, set[str]]]:
        """Each with the names in it. A link to another run's step is read, but never removed."""
        listed = [(s, self.names(self.place(s))) for s in newest_first(self.names(self.path))]
        return [
            (step, names)
            for step, names in listed
            if _OUTLINE in names
            if not any(os.path.islink(str(x)) for x in (self.place(step), self.tensors(step)))
        ]

    def _remove(self, step: int) -> None:
        """In this order, what a kill leaves behind is still known to be ours, and unfinished."""
        place, tensors = self.place(step), self.tensors(step)
        own = (place / name for name in (_COMMIT, _DRAFT, NOTES, NOTES_DRAFT))
        for file in [*own, *(tensors / n for n in self.names(tensors))]:
            with suppress(FileNotFoundError):
                file.unlink()
        with suppress(OSError):  # A bucket's folders go by themselves.
            tensors.rmdir()
        (place / _OUTLINE).unlink()
        if not self.is_bucket:
            with suppress(OSError):
                place.rmdir()


def _open(directory: str) -> Any:
    if "://" not in (local := directory.removeprefix("file://")):
        return Path(local)
    try:
        from upath import UPath
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"checkpoints in {directory} need `pip install universal-pathlib`, and gcsfs for gs://"
        ) from error
    # Another host's files must not be hidden by a listing from before they were written.
    return UPath(directory, use_listings_cache=False)
