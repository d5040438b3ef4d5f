"""Hides what a standby has imported, and hands it over as the script asks for it.

So the script sees in `sys.modules` what it would see in a cold start, and each import is checked at
the moment at which a cold start would have run it.
"""

from __future__ import annotations

import copy
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from types import ModuleType
from typing import Any

from . import differences, libraries
from .preload import Loaded


class Hidden:
    """`start_afresh` is given the reason, and returns only if it is too late for that."""

    def __init__(self, loaded: list[Loaded], start_afresh: Callable[[str], None]) -> None:
        self._loaded, self._start_afresh = list(loaded), start_afresh
        self._cores = os.sched_getaffinity(0)
        self._lock = threading.RLock()
        self._owners = {name: one for one in loaded for name in one.modules}
        # `from package import module` asks for no import if the package has that attribute.
        self._detached: set[str] = set()
        for name, one in self._owners.items():
            parent, _, child = name.rpartition(".")
            members = getattr(sys.modules.get(parent), "__dict__", {})
            if self._owners.get(parent) is not one and members.get(child) is one.modules[name]:
                del members[child]
                self._detached.add(name)
        for name in self._owners:
            sys.modules.pop(name, None)
        for one in loaded:
            one.traces.take_back()
        sys.meta_path.insert(0, self)

    @property
    def holds_native_code(self) -> bool:
        return any(one.native for one in self._loaded)

    def foreseen_difference(self) -> str:
        """Supposing that the script changes no more variables before it has the native code."""
        variables: dict[str, Any] = dict(os.environ)
        last = max((place for place, one in enumerate(self._loaded) if one.native), default=-1)
        for one in self._loaded[: last + 1]:
            present = {name: value for name, value in variables.items() if value is not None}
            if reason := differences.in_variables(one, present):
                return reason
            variables.update(one.traces.variables)
        return ""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Finding is not yet importing: a script may only be asking whether a package is there."""
        if (one := self._owners.get(name)) is None:
            return None
        original = getattr(one.modules.get(name), "__dict__", {}).get("__spec__")
        spec = copy.copy(original) if isinstance(original, ModuleSpec) else ModuleSpec(name, None)
        spec.name = name
        spec.loader = _Handover(name, self._hand_over, spec.loader)  # type: ignore[assignment]
        return spec

    def _hand_over(self, name: str) -> None:
        with self._lock:
            del sys.modules[name]  # Python's own empty one.
            package = libraries.package_of(name)
            is_a_dependency = package in self._owners and package not in libraries.KNOWN
            reason = self._lend(package) if is_a_dependency else self._show_through(name)
            if reason:
                self._start_afresh(reason)
                self._forget()
        if name not in sys.modules:
            spec = importlib.util.find_spec(name)
            if spec is None or spec.loader is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)

    def _lend(self, package: str) -> str:
        """The script imports for itself what a library brought in, perhaps long before that one."""
        names = [name for name in self._owners if libraries.package_of(name) == package]
        owners = {self._owners[name] for name in names}
        reasons = (differences.in_variables(one, os.environ, package) for one in owners)
        reason = next(filter(None, reasons), "") or differences.in_path({package}, sys.path)
        if not reason:
            self._put_back(names)
        return reason

    def _show_through(self, name: str) -> str:
        """Each import may rest on all those before it."""
        while name in self._owners:
            one = self._loaded[0]
            if reason := self._difference(one, name):
                return reason
            del self._loaded[0]
            self._put_back([name for name in one.modules if name in self._owners])
            one.traces.leave()
        return ""

    def _difference(self, one: Loaded, asked: str) -> str:
        if one.native and (setting := libraries.unrepeatable_setting(self._cores)):
            return f"the script {setting} before it imports {one.name}"
        # What it sets between this import and the one that it used to make would go unchecked.
        if one.native and asked != one.name and (edit := differences.in_files(one.planned.sources)):
            return f"{edit}, and now imports {asked} before {one.name}"
        if taken := [name for name in one.modules if name in self._owners and name in sys.modules]:
            return f"the script has its own {taken[0]} in sys.modules"
        path = [entry for entry in map(str, sys.path) if entry not in one.traces.path]
        return differences.in_variables(one, os.environ) or differences.in_path(one.sought, path)

    def _put_back(self, names: list[str]) -> None:
        for name in names:
            sys.modules[name] = self._owners.pop(name).modules[name]
        for name in self._detached.intersection(names):
            parent, _, child = name.rpartition(".")
            if parent in sys.modules:
                vars(sys.modules[parent])[child] = sys.modules[name]

    def _forget(self) -> None:
        """What is still hidden will be imported again, but for native code, which cannot be."""
        files = {name: libraries.file_of(one.modules[name]) for name, one in self._owners.items()}
        self._put_back([name for name in files if files[name].endswith(tuple(EXTENSION_SUFFIXES))])
        self._owners.clear()
        self._loaded.clear()


class _Handover:
    """A loader. Python gives the importer whatever is in `sys.modules` once it has run."""

    def __init__(self, name: str, hand_over: Callable[[str], None], original: object) -> None:
        self._name, self._hand_over, self._original = name, hand_over, original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._hand_over(self._name)
