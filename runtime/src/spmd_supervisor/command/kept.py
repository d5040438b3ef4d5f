"""What a supervisor keeps from one attempt for the next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from spmd_supervisor.protocol import wire


class Kept(Protocol):
    def variables(self, order: wire.Order, index: int, env: Mapping[str, str]) -> dict[str, str]:
        """What to add to `env`, so that the host's process `index` finds it. Changes nothing."""

    def close(self) -> None:
        """The supervisor is about to end, and no process of the command is left."""
