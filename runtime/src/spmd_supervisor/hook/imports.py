"""Two changes to Python's import system, neither of which imports anything itself."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

_BESIDE_THE_SUPERVISOR = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


class _RuntimeFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "spmd":
            return None
        return importlib.machinery.PathFinder.find_spec(name, [_BESIDE_THE_SUPERVISOR])


def offer_runtime() -> None:
    """Make our copy of `spmd` importable, as a last resort, so that an image's own wins."""
    sys.meta_path.append(_RuntimeFinder())


class _ImportWatcher:
    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._then = then
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # A loader may serve several modules.
                self._then(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def after_import(name: str, then: Callable[[ModuleType], None]) -> None:
    sys.meta_path.insert(0, _ImportWatcher(name, then))
