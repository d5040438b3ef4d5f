"""The checkpoint folder: where it is, how steps are named, and the proof that hosts share it."""

from __future__ import annotations

import contextlib
import os
import re
import time
import uuid
from typing import Any

from spmd.errors import DisagreementError
from spmd.peers.group import Peers
from spmd.wording import name_some

# Network file systems may take a moment to show one client what another wrote.
_VISIBLE_WITHIN_SECONDS = 5.0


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


def require_shared(folder: Any, peers: Peers) -> None:
    """`folder` is a `pathlib.Path`, or a path of the same kind into an object store."""
    mine = f".spmd-probe-{uuid.uuid4().hex}"
    try:
        error = _write(folder, mine)
        topic = "the checkpoint folder"
        first = peers.settle(topic, mine, lambda names: next(iter(names.values())), error)
        sight = {"folder": str(folder), "sees": _appears(folder / first)}
        peers.settle(topic, sight, _require_all_see)
    finally:
        with contextlib.suppress(OSError):
            (folder / mine).unlink()


def _write(folder: Any, name: str) -> OSError | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("")
    except OSError as error:
        return OSError(f"cannot write checkpoints to {folder}: {error}")
    return None


def _appears(path: Any) -> bool:
    deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _require_all_see(sights: dict[str, Any]) -> None:
    blind = [
        f"{host} (in {sight['folder']})" for host, sight in sights.items() if not sight["sees"]
    ]
    if blind:
        writer, sight = next(iter(sights.items()))
        raise DisagreementError(
            f"the checkpoint folder is not shared: {name_some(blind)} cannot see a file that "
            f"{writer} wrote in {sight['folder']}; use a bucket, or a volume that all hosts mount"
        )
