"""What a folder of checkpoints holds. Nothing here writes, or takes the lock."""

from __future__ import annotations

import os

from spmd.checkpoints.folder import checkpoint_directory


def named_directory(argument: str, directory: str | os.PathLike[str]) -> str:
    """For a folder that is not the run's own, and so must never default to it."""
    if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
        raise ValueError(f"{argument} is {directory!r:.60}; use a folder, or a URL like gs://b/run")
    return checkpoint_directory(directory)
