"""Two changes to Python's import system, neither of which imports anything itself."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TypeVar

from ..protocol import notes

# Given a module's name, the module, and the function that it must call to run the module.
Run = Callable[[str, ModuleType, "Callable[[ModuleType], None]"], None]
_Function = TypeVar("_Function", bound="Callable[..., None]")


def as_pythons_own(function: _Function) -> _Function:
    """A warning that a module raises is blamed on its importer. Python finds that one by skipping
    the frames whose file has such a name."""
    function.__code__ = function.__code__.replace(co_filename="<importlib._bootstrap of spmdjob>")
    return function


class _OurCopy:
    """Finds one package beside the supervisor, and none of whatever else is in that folder."""

    def __init__(self, name: str, on_found: Callable[[], None] = lambda: None) -> None:
        self._name = name
        self._on_found = on_found

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, [notes.VOLUME])
        if spec is not None:
            self._on_found()
        return spec


def offer_runtime() -> None:
    """Make our copy of `spmd` importable, as a last resort, so that an image's own wins.

    `spmd` imports the `spmd_supervisor` of its own release. So once ours is used, that comes first.
    """
    sys.meta_path.append(
        _OurCopy("spmd", lambda: sys.meta_path.insert(0, _OurCopy("spmd_supervisor")))
    )


class _ImportWatcher:
    def __init__(self, wants: Callable[[str], bool], run: Run) -> None:
        self._wants, self._run = wants, run
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not self._wants(name) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        @as_pythons_own
        def exec_module(module: ModuleType) -> None:
            if module.__name__ == name:  # A loader may serve several modules.
                self._run(name, module, execute)
            else:
                execute(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def around_import(wants: Callable[[str], bool], run: Run) -> _ImportWatcher:
    """Returns what it has added to `sys.meta_path`."""
    sys.meta_path.insert(0, watcher := _ImportWatcher(wants, run))
    return watcher


def after_import(acts: Mapping[str, Callable[[ModuleType], None]]) -> _ImportWatcher:
    """By the name of the module that each is to be given."""

    @as_pythons_own
    def run(name: str, module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
        execute(module)
        # A release that is not as we expect must still be importable.
        with contextlib.suppress(Exception):
            acts[name](module)

    return around_import(acts.__contains__, run)
