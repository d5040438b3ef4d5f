"""An export's folder, in which only what an export wrote is ever replaced.

The record is a stored format. It is written before any other file, and lists them all in order.
A name on it proves nothing, since the user may have rewritten the file. So it gives each small
file's checksum, and a file of weights has our mark in its header.
"""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress

from spmd.checkpoints.export_plan import ADAPTER_CONFIG, ENTRANCES, Plan
from spmd.checkpoints.folder import StepFolder
from spmd.wording import name_some

_RECORD, _DRAFT = ".spmd-export.json", ".spmd-export-draft."
METADATA = {"format": "pt", "exported_by": "spmd"}
# safetensors begins its header with the metadata.
_MARK, _MARK_WITHIN_BYTES = b'"exported_by":"spmd"', 128


class ExportFolder:
    def __init__(self, store: StepFolder) -> None:
        self._store, self._path = store, store.path

    def begin(self, plan: Plan) -> None:
        """Removes an earlier export, whole or not. If it raises, it has changed nothing."""
        names, small = self._store.names(self._path), {**plan.before, **plan.after}
        earlier = self._record() if _RECORD in names else {}
        # A tokenizer keeps its further chat templates in a folder.
        for inner in names & {name.partition("/")[0] for name in [*earlier, *small] if "/" in name}:
            names |= {f"{inner}/{name}" for name in self._store.names(self._path / inner)}
        ours = [name for name in earlier if name in names and self._is_ours(name, earlier[name])]
        theirs = names - set(ours)
        # Such as a tokenizer that the script has saved itself. It stays the script's.
        alike = {name for name in theirs & set(plan.before) if self._read(name) == small[name]}
        if in_the_way := sorted((theirs & {*plan.names, *ENTRANCES}) - alike):
            raise FileExistsError(
                f"{self._path} holds {name_some(in_the_way)}, which export_safetensors did not "
                "write, or which has changed since; move that away, or use another folder"
            )
        # An adapter is of no use without its base model, so neither replaces the other.
        if ENTRANCES & names and (ADAPTER_CONFIG in names) != (ADAPTER_CONFIG in small):
            held = "an adapter" if ADAPTER_CONFIG in names else "a whole model"
            raise FileExistsError(
                f"{self._path} holds {held}; export adapters and whole models to separate folders"
            )
        for name in [*reversed(ours), *(name for name in names if name.startswith(_DRAFT))]:
            (self._path / name).unlink()
        files = {n: _checksum(small[n]) if n in small else None for n in plan.names}
        record = {"files": {name: proof for name, proof in files.items() if name not in alike}}
        self.put(_RECORD, json.dumps(record).encode())
        for name in plan.before.keys() - alike:
            self.put(name, small[name])

    def put(self, name: str, data: bytes) -> None:
        """The file appears whole or not at all."""
        path = self._path / name
        try:
            if self._store.is_bucket:
                path.write_bytes(data)
                return
            os.makedirs(path.parent, exist_ok=True)
            with open(draft := self._path / f"{_DRAFT}{path.name}", "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, path)
        except OSError as error:
            raise OSError(f"cannot write {path}: {error}") from error

    def _record(self) -> dict[str, str | None]:
        with suppress(ValueError, KeyError, TypeError):
            return dict(json.loads(self._read(_RECORD))["files"])
        raise FileExistsError(
            f"{self._path / _RECORD} is not an export's record; move it, or use another folder"
        )

    def _is_ours(self, name: str, checksum: str | None) -> bool:
        if checksum is None:
            return _MARK in self._read(name, _MARK_WITHIN_BYTES)
        return _checksum(self._read(name)) == checksum

    def _read(self, name: str, size: int = -1) -> bytes:
        with (self._path / name).open("rb") as file:
            return bytes(file.read(size))


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
