"""The copies of the runtime on a host, each in a folder that is named for its digest."""

from __future__ import annotations

import contextlib
import os
import re
import time

from spmd_supervisor.host.folder import JobFolder
from spmd_supervisor.host.frames import Refused
from spmd_supervisor.protocol import notes

DIGEST_LENGTH = 24
# One that no job uses yet may be another controller's, which is about to start a job.
_KEPT_SECONDS = 7 * 24 * 60 * 60


def prune(root: str) -> None:
    parent, own = os.path.split(notes.VOLUME)
    with contextlib.suppress(OSError, Refused):
        os.utime(notes.VOLUME)
        launches = filter(None, (folder.launch() for folder in JobFolder.all_in(root)))
        for name in set(os.listdir(parent)) - {own, *(one["release"] for one in launches)}:
            path = os.path.join(parent, name)
            is_ours = re.fullmatch(f"[0-9a-f]{{{DIGEST_LENGTH}}}", name)
            if is_ours and os.path.getmtime(path) < time.time() - _KEPT_SECONDS:
                import shutil

                shutil.rmtree(path)
