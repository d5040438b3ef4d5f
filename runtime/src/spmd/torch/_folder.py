"""Checkpoints in a folder or bucket. The layout is a stored format.

`<step>/outline.pt` is the nested state with hollow tensors. It comes first, and marks the step's
folder as ours. `<step>/tensors` is a torch.distributed.checkpoint, by dotted name.
`<step>/commit.json` comes last, and a step without it does not exist. No folder is ever renamed,
since a bucket cannot do that at once.
"""

from __future__ import annotations

import io
import json
import os
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from spmd.checkpoints.folder import occupied, step_named
from spmd.torch import _state

_OUTLINE, _TENSORS, _COMMIT = "outline.pt", "tensors", "commit.json"


class Folder:
    def __init__(self, directory: str) -> None:
        self.path = _open(directory)

    def steps(self) -> list[int]:
        return self._steps_with(_COMMIT)

    def tensors(self, step: int) -> str:
        return str(self.path / str(step) / _TENSORS)

    def outline(self, step: int) -> Any:
        return _decode((self.path / str(step) / _OUTLINE).read_bytes())

    def notes(self, step: int) -> Any:
        return json.loads((self.path / str(step) / _COMMIT).read_text())

    def begin(self, step: int, outline: bytes) -> None:
        """Only one host may call this, while no other is writing."""
        for unfinished in set(self._ours()) - set(self.steps()):
            self._remove(unfinished)
        folder = self.path / str(step)
        if folder.exists() and any(folder.iterdir()):
            raise occupied(folder)
        folder.mkdir(exist_ok=True)
        (folder / _OUTLINE).write_bytes(outline)

    def commit(self, step: int, notes: Any, keep: int | None) -> None:
        commit = self.path / str(step) / _COMMIT
        draft = commit.with_suffix(".tmp")
        with draft.open("w") as file:
            json.dump(notes, file)
            if isinstance(draft, Path):
                file.flush()
                os.fsync(file.fileno())
        draft.rename(commit)
        for old in sorted(set(self._ours()) & set(self.steps()))[:-keep] if keep else []:
            self._remove(old)

    def _steps_with(self, name: str) -> list[int]:
        folders = self.path.iterdir() if self.path.exists() else []
        steps = (step_named(folder.name) for folder in folders)
        return sorted(s for s in steps if s is not None and (self.path / str(s) / name).exists())

    def _ours(self) -> list[int]:
        """A link to another run's checkpoint is read like any other, but never removed."""

        def is_linked(step: int) -> bool:
            return os.path.islink(str(self.path / str(step))) or os.path.islink(self.tensors(step))

        return [step for step in self._steps_with(_OUTLINE) if not is_linked(step)]

    def _remove(self, step: int) -> None:
        """In this order, what a kill leaves behind is still known to be ours, and unfinished."""
        folder = self.path / str(step)
        (folder / _COMMIT).unlink(missing_ok=True)
        for file in [*(folder / _TENSORS).glob("*"), folder / "commit.tmp"]:
            file.unlink(missing_ok=True)
        with suppress(OSError):  # A bucket's folders go by themselves.
            (folder / _TENSORS).rmdir()
        (folder / _OUTLINE).unlink()
        with suppress(OSError):
            folder.rmdir()


def encode(outline: Any) -> bytes:
    """Refuses now what a resume could not read, because an outline is read as plain data only."""
    try:
        _decode(encoded := _encode(outline))
    except (pickle.PickleError, AttributeError, TypeError) as error:
        for name, leaf in _state.leaves(outline).items():
            try:
                _decode(_encode(leaf))
            except (pickle.PickleError, AttributeError, TypeError):
                raise TypeError(
                    f"the state's {name} is a {type(leaf).__name__}, which a checkpoint cannot "
                    "hold; use tensors, numbers, text, or something with a state_dict()"
                ) from error
        raise
    return encoded


def _encode(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _decode(encoded: bytes) -> Any:
    return torch.load(io.BytesIO(encoded), weights_only=True)


def _open(directory: str) -> Any:
    if "://" not in directory:
        return Path(directory)
    try:
        from upath import UPath
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"checkpoints in {directory} need `pip install universal-pathlib`, and gcsfs for gs://"
        ) from error
    # Another host's files must not be hidden by a listing from before they were written.
    return UPath(directory, use_listings_cache=False)
