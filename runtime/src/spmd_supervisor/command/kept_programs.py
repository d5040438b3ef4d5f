"""The folder for compiled programs, which outlives each attempt. The hook makes and fills it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping

from spmd_supervisor.protocol import notes, programs, wire
from spmd_supervisor.protocol.setup import Setup


class KeptPrograms:
    def __init__(self, setup: Setup) -> None:
        parent = tempfile.gettempdir() if setup.local else notes.VOLUME
        # What it holds is run, so no other user may guess its name and make it first.
        self._folder = os.path.join(parent, f"spmd-programs-{os.urandom(16).hex()}")

    def variables(self, order: wire.Order, index: int, env: Mapping[str, str]) -> dict[str, str]:
        return {programs.FOLDER_VARIABLE: self._folder}

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
