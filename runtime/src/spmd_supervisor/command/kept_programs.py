"""Compiled programs, which outlive each attempt."""

from __future__ import annotations

from collections.abc import Mapping

from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.setup import Setup


class KeptPrograms:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def variables(self, order: wire.Order, index: int, env: Mapping[str, str]) -> dict[str, str]:
        return {}

    def close(self) -> None:
        pass
