"""The folder for compiled programs, which outlives each attempt. The hook makes and fills it."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping

from spmd_supervisor.command import keys
from spmd_supervisor.protocol import notes, programs, wire
from spmd_supervisor.protocol.setup import SECRET_VARIABLE, Setup


class KeptPrograms:
    def __init__(self, setup: Setup) -> None:
        parent = tempfile.gettempdir() if setup.local else setup.scratch or notes.VOLUME
        # What it holds is run, so no other user may guess its name and make it first.
        self._folder = os.path.join(parent, f"spmd-programs-{os.urandom(16).hex()}")
        self._secret_file = self._folder + programs.SECRET_SUFFIX
        if "," in os.environ.get("SPMD_SIZES", "") and "SPMD_ISLANDS" not in os.environ:
            # Not in a variable, since scripts print those.
            secret = keys.derived("programs", os.environ[SECRET_VARIABLE])
            with contextlib.suppress(OSError), open(self._secret_file, "xb", opener=_own) as file:
                file.write(secret)

    def variables(self, order: wire.Order, index: int, env: Mapping[str, str]) -> dict[str, str]:
        return {programs.FOLDER_VARIABLE: self._folder}

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(self._secret_file)


def _own(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
