"""Hides what a standby has imported, and hands it over as the script asks for it.

So the script sees in `sys.modules` what it would see in a cold start, and each import is checked at
the moment at which a cold start would have run it.
"""

from __future__ import annotations

import copy
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from . import differences, libraries
from .preload import Loaded


class Hidden:
    """`start_afresh` is given the reason."""

    def __init__(self, loaded: list[Loaded], start_afresh: Callable[[str], NoReturn]) -> None:
        self._loaded, self._start_afresh = list(loaded), start_afresh
        self._cores = os.sched_getaffinity(0)
        # The imports that were handed over with another that was asked for.
        self.along: list[str] = []
        self._lock = threading.RLock()
        self._owners = {name: one for one in loaded for name in one.modules}
        # `from package import module` asks for no import if the package has that attribute.
        self._detached: set[str] = set()
        for name, one in self._owners.items():
            parent, _, child = name.rpartition(".")
            members = libraries.members_of(sys.modules.get(parent))
            if self._owners.get(parent) is not one and members.get(child) is one.modules[name]:
                del members[child]
                self._detached.add(name)
        for name in self._owners:
            sys.modules.pop(name, None)
        for one in loaded:
            one.traces.take_back()
        sys.meta_path.insert(0, self)

    @property
    def native_import(self) -> str:
        """The name of the next one, if one is left."""
        return next((one.name for one in self._loaded if one.native), "")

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
        original = libraries.members_of(one.modules[name]).get("__spec__")
        spec = copy.copy(original) if isinstance(original, ModuleSpec) else ModuleSpec(name, None)
        spec.name = name
        spec.loader = _Handover(partial(self._hand_over, one, name), spec.loader)  # type: ignore[assignment]
        return spec

    def _hand_over(self, one: Loaded, name: str, empty: ModuleType) -> None:
        with self._lock:
            if obstacle := libraries.obstacle(name, empty, self._cores):
                self._start_afresh(obstacle)
            del sys.modules[name]
            package = libraries.package_of(name)
            if package in self._owners and package not in libraries.KNOWN:
                self._lend(package)
            while name in self._owners:
                self._show_next(name)
            # Another thread may have been given it since Python looked for it.
            sys.modules.setdefault(name, one.modules[name])

    def _lend(self, package: str) -> None:
        """The script imports for itself what a library brought in, perhaps long before that one."""
        for one in [one for one in self._loaded if package in one.planned.inside]:
            # In the package's name, so that this attempt's record says so too.
            exec("__import__(name)", {"__name__": package, "name": one.name})
        names = [name for name in self._owners if libraries.package_of(name) == package]
        owners = {self._owners[name] for name in names}
        reasons = (differences.in_variables(one, os.environ, package) for one in owners)
        if reason := next(filter(None, reasons), "") or differences.in_path({package}, sys.path):
            self._start_afresh(reason)
        self._put_back(names)

    def _show_next(self, asked: str) -> None:
        """Each import may rest on all those before it, so they are handed over in order."""
        one = self._loaded[0]
        if reason := self._difference(one, asked):
            self._start_afresh(reason)
        del self._loaded[0]
        self._put_back([name for name in one.modules if name in self._owners])
        one.traces.leave()
        if one.name != asked:
            self.along.append(one.name)

    def _difference(self, one: Loaded, asked: str) -> str:
        # What it sets between this import and the one that it used to make would go unchecked.
        if asked != one.name and (edit := differences.in_files(one.planned.sources)):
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
                libraries.members_of(sys.modules[parent])[child] = sys.modules[name]


class _Handover:
    """A loader. Python gives the importer whatever is in `sys.modules` once it has run."""

    def __init__(self, hand_over: Callable[[ModuleType], None], original: object) -> None:
        self.exec_module, self._original = hand_over, original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None
