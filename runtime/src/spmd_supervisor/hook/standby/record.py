"""Notes each library that the script imports, with what the script had set up for that import."""

from __future__ import annotations

import _thread
import contextlib
import marshal
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType, SimpleNamespace

from ...protocol import notes, standby
from .. import imports
from . import libraries

_MOST_IMPORTS = 2000


class Import(SimpleNamespace):
    """One that no other import of a known library has caused."""

    name: str
    # What the script has changed since the last one. None removes a variable.
    variables: dict[str, str | None]
    path: list[str]
    folder: str
    # Those of `libraries.NATIVE` that it loads. The fields below are set only if there is one.
    native: list[str]
    obstacle: str
    # The script's file, the line that it is at, and the stamps of the user's files so far.
    script: str
    line: int
    sources: dict[str, tuple[int, ...]]


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    return {
        name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)
    }


def apply(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def read(path: str) -> list[Import]:
    found = []
    with open(path, "rb") as file, contextlib.suppress(EOFError):
        while True:
            found.append(Import(**marshal.load(file)))
    return found


def write(path: str, plan: list[Import], mode: str = "wb") -> None:
    with open(path, mode, buffering=0) as file:
        file.write(b"".join(marshal.dumps(vars(one)) for one in plan))


def start(folder: str) -> None:
    notes.remove(folder, standby.IMPORTS)  # An earlier program's, or ours before we started afresh.
    recorder = _Recorder(os.path.join(folder, standby.IMPORTS))
    imports.around_import(recorder.wants, recorder.record)


class _Recorder:
    def __init__(self, path: str) -> None:
        self._path, self._left = path, _MOST_IMPORTS
        self._owner = os.getpid(), _thread.get_ident()
        self._cores = os.sched_getaffinity(0)
        self._variables = dict(os.environ)
        self._libraries_paths: list[str] = []
        self._busy = False

    def wants(self, name: str) -> bool:
        if self._busy or not self._left or libraries.package_of(name) not in libraries.KNOWN:
            return False
        return (os.getpid(), _thread.get_ident()) == self._owner

    def record(self, name: str, module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
        if not self.wants(name):
            execute(module)
            return
        absent = libraries.NATIVE.difference(sys.modules) | libraries.NATIVE & {name}
        path, variables = list(sys.path), changes(self._variables, os.environ)
        obstacle = libraries.unrepeatable_setting(self._cores)
        self._busy = True
        try:
            execute(module)
        finally:
            self._busy, self._variables = False, dict(os.environ)
            self._libraries_paths += [entry for entry in sys.path if entry not in path]
        try:
            one = Import(
                name=name,
                variables={k: v for k, v in variables.items() if not standby.is_given_late(k)},
                path=[str(entry) for entry in path if entry not in self._libraries_paths],
                folder=os.getcwd(),
                native=[package for package in absent if package in sys.modules],
            )
            if one.native:
                one.obstacle, one.line, one.sources = obstacle, _scripts_line(), _sources()
                one.script = libraries.file_of(sys.modules.get("__main__"))
            write(self._path, [one], "ab")
            self._left -= 1
        except Exception:  # A record with a gap would mislead.
            self._left = 0


def _scripts_line() -> int:
    frame, line = sys._getframe().f_back, 0
    while frame is not None:
        if frame.f_globals.get("__name__") == "__main__":
            line = frame.f_lineno
        frame = frame.f_back
    return line


def _sources() -> dict[str, tuple[int, ...]]:
    files = filter(None, map(libraries.file_of, list(sys.modules.values())))
    own = (file for file in files if not libraries.is_installed(file))
    return {os.path.abspath(file): libraries.stamp(file) for file in own}
