"""Runs inside each Python process of the command. It imports no framework and never raises.

A *main* process is the outermost Python process, or one that has joined JAX's rendezvous. Only
main processes report failures and stacks. The rest, such as a loader's workers, are left alone.
Imports here are relative, since `sitecustomize` loads the package under another name.
"""

from __future__ import annotations

import os

from ..protocol import notes
from . import imports, lone_copies, rendezvous
from .witness import Witness

_OUTERMOST_VARIABLE = "SPMD_OUTERMOST_PID"


def install() -> None:
    folder = os.environ.get(notes.FOLDER_VARIABLE)
    if not folder or not os.path.isdir(folder):
        return
    witness = Witness(folder)
    if os.environ.setdefault(_OUTERMOST_VARIABLE, str(os.getpid())) == str(os.getpid()):
        witness.watch()
        notes.remove(folder, notes.EXCEPTION)  # The command has got over any earlier one.
        imports.after_import("torch_xla.runtime", lone_copies.guard)
    imports.offer_runtime()
    imports.after_import("jax.distributed", lambda module: rendezvous.wrap(module, witness.joined))
