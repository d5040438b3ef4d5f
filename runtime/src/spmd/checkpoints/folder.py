"""The checkpoint folder: where it is, how steps are named, and what every layout does alike."""

from __future__ import annotations

import copy
import itertools
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from spmd.checkpoints import notes
from spmd.checkpoints.notes import NOTES, NOTES_DRAFT, Notes
from spmd.checkpoints.retention import Retention

# Empty files, whose names are a stored format. One says that the run has gone back to a step, and
# the other that a step is on its way to another name.
_WENT_BACK = "spmd-went-back-to-"
_MOVING = ".spmd-moving-"


def checkpoint_directory(directory: str | os.PathLike[str] | None) -> str:
    text = os.fspath(directory or os.environ.get("SPMD_CHECKPOINT_DIR", ""))
    if not text:
        raise ValueError(
            "there is no checkpoint folder; set checkpointDir in the manifest, "
            "or give Checkpointer a directory"
        )
    if "://" in text and not text.startswith("file://") and (mark := re.search(r"[*?[]", text)):
        raise ValueError(
            f"{text} has `{mark[0]}` in its name. Bucket clients take that for a pattern, and "
            "would remove other runs' checkpoints; use a name without `*`, `?` or `[`"
        )
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


def step_named(name: str) -> int | None:
    """Only a name that a save would choose is a step. `007` is somebody else's."""
    return int(name) if re.fullmatch("0|[1-9][0-9]*", name) else None


def occupied(place: Any) -> FileExistsError:
    return FileExistsError(f"{place} holds something else; move it, or use another folder")


def newest_first(names: Iterable[str]) -> list[int]:
    return sorted({step for step in map(step_named, names) if step is not None}, reverse=True)


class StepFolder(ABC):
    """A folder of steps, beside which users keep their own things.

    What is there is learned from listings. `exists()` answers False when it could not ask, and a
    checkpoint that seems to be absent is a fresh start.
    """

    # A `pathlib.Path`, or a path of the same kind into an object store.
    path: Any
    # The file in a step that shows it to be ours.
    mark: str
    # A later step may yet be given up, so it must not push out an older one.
    counts_up_to: float = math.inf
    _only: Container[int] | None = None

    @abstractmethod
    def is_committed(self, step: int, beside: set[str]) -> bool:
        """`beside` is the names in the folder. The step need be neither ours nor whole."""

    @abstractmethod
    def looks_ours(self, step: int) -> bool:
        """Also when any one of its files is damaged. This is not proof enough to remove it."""

    @abstractmethod
    def begin(self, step: int, last: int | None) -> None:
        """Removes our unfinished saves, and claims the step. `last` is the run's latest save."""

    @abstractmethod
    def finish(self, step: int) -> None:
        """After the step's commit, removes those of our checkpoints that need not be kept."""

    @abstractmethod
    def list_bucket(self, place: Any) -> Iterable[str]:
        """The names under `place`, from the store itself and not from a client's cache."""

    @abstractmethod
    def move_in_bucket(self, place: Any, target: Any) -> None:
        """Whenever it is cut short, each object is in one place or both."""

    @property
    def is_bucket(self) -> bool:
        return "://" in str(self.path)

    def place(self, step: int) -> Any:
        return self.path / str(step)

    def names(self, place: Any) -> set[str]:
        try:
            return set(self.list_bucket(place) if self.is_bucket else os.listdir(place))
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def committed(self, before: int | None = None) -> Iterator[int]:
        """The newest first."""
        names = self.names(self.path)
        steps = (step for step in newest_first(names) if before is None or step < before)
        steps = (step for step in steps if self._only is None or step in self._only)
        moving = {name.partition(".")[0] for name in _after(_MOVING, names)}
        return (s for s in steps if str(s) not in moving and self.is_committed(s, names))

    def with_only(self, steps: Container[int]) -> StepFolder:
        """For reading: the same folder, in which no other step seems to be committed."""
        view = copy.copy(self)
        view._only = steps
        return view

    def latest_step(self, before: int | None = None) -> int | None:
        return next(self.committed(before), None)

    def has_an_unfinished_step(self) -> bool:
        steps = newest_first(names := self.names(self.path))
        return bool(steps) and not self.is_committed(steps[0], names)

    def step_notes(self, step: int) -> Notes:
        """Its metric, and whether it is finite. Any process may ask, and nothing is changed."""
        try:
            return notes.decode(bytes((self.place(step) / NOTES).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return Notes()

    def all_notes(self) -> dict[int, Notes]:
        return {step: self.step_notes(step) for step in self.committed()}

    def write_notes(self, step: int, noted: Notes) -> None:
        """A reader gets the old notes or the new."""
        place = self.place(step)
        if self.is_bucket:
            (place / NOTES).write_bytes(notes.encode(noted))
            return
        place.mkdir(exist_ok=True)
        with (place / NOTES_DRAFT).open("wb") as file:
            self.write_through(file, notes.encode(noted))
        os.replace(place / NOTES_DRAFT, place / NOTES)

    def write_through(self, file: IO[bytes], data: bytes) -> None:
        file.write(data)
        if not self.is_bucket:
            file.flush()
            os.fsync(file.fileno())

    def kept(self, retention: Retention, ours: Iterable[int]) -> set[int]:
        steps = set(ours)
        noted = {step: self.step_notes(step) for step in steps if step <= self.counts_up_to}
        pinned = [*self.gone_back_to(self.names(self.path)), *steps.difference(noted)]
        return retention.kept(noted, pinned)

    def record_of_going_back(self, step: int) -> Any:
        return self.path / f"{_WENT_BACK}{step}"

    def gone_back_to(self, names: Iterable[str]) -> list[int]:
        return newest_first(_after(_WENT_BACK, names))

    def holds_something(self, place: Any) -> bool:
        """False if there are only empty folders."""
        if os.path.islink(str(place)):
            return True
        if not place.is_dir():
            return bool(place.exists())
        return any(self.holds_something(place / name) for name in self.names(place))

    def set_aside(self, step: int, why: str) -> Any:
        """Moves the step to a name that nothing reads or removes, and returns its new place."""
        taken = self.names(self.path)
        names = (f"{step}.{why}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        target = self.path / next(name for name in names if name not in taken)
        (moving := self.path / f"{_MOVING}{target.name}").write_text("")
        if self.is_bucket:
            self.move_in_bucket(self.place(step), target)
        else:
            _move_each_file(Path(self.place(step)), Path(target), self.mark)
        moving.unlink()
        return target

    def finish_moves(self) -> None:
        """What a kill has cut in two would else be taken for an unfinished save, and removed."""
        for name in _after(_MOVING, self.names(self.path)):
            if (step := step_named(name.partition(".")[0])) is None:
                continue
            if self.is_bucket:
                self._move_each_object(self.place(step), self.path / name)
            else:
                _move_each_file(Path(self.place(step)), Path(self.path / name), self.mark)
            (self.path / f"{_MOVING}{name}").unlink()

    def _move_each_object(self, place: Any, target: Any) -> None:
        if place.is_dir():
            for name in self.names(place):
                self._move_each_object(place / name, target / name)
        elif place.exists():
            self.move_in_bucket(place, target)


def _after(prefix: str, names: Iterable[str]) -> list[str]:
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _move_each_file(source: Path, target: Path, mark: str) -> None:
    """A mounted bucket cannot rename a folder. The step's mark goes last."""
    if source.is_symlink():
        source.rename(target)
        return
    files = [path for path in source.rglob("*") if path.is_symlink() or not path.is_dir()]
    for file in sorted(files, key=lambda path: (path == source / mark, len(path.parts))):
        os.renames(file, target / file.relative_to(source))
