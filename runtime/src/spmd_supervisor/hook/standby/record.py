"""Notes each library that the script imports, with what the script had set up for that import."""

from __future__ import annotations

import _thread
import contextlib
import marshal
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, ModuleType, SimpleNamespace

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
    obstacle: str
    # The packages that were being imported around it.
    inside: list[str]
    # Those of `libraries.NATIVE` that it loads, if the script has not yet begun to train.
    native: list[str]
    # Only if there is one: the script's file, the line that it is at, and the user's files so far.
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


def start(folder: str, is_training: Callable[[], bool], along: list[str]) -> None:
    """A standby adds to `along` what it hands over unasked, which Python then never looks for."""
    notes.remove(folder, standby.IMPORTS)  # An earlier program's.
    recorder = _Recorder(os.path.join(folder, standby.IMPORTS), is_training, along)
    imports.around_import(recorder.wants, recorder.record)


class _Recorder:
    def __init__(self, path: str, is_training: Callable[[], bool], along: list[str]) -> None:
        self._path, self._left = path, _MOST_IMPORTS
        self._is_training, self._along = is_training, along
        self._owner = os.getpid(), _thread.get_ident()
        self._cores = os.sched_getaffinity(0)
        self._variables = dict(os.environ)
        self._libraries_paths: list[str] = []
        self._busy = False

    def wants(self, name: str) -> bool:
        if self._busy or not self._left or libraries.package_of(name) not in libraries.KNOWN:
            return False
        return (os.getpid(), _thread.get_ident()) == self._owner

    @imports.as_pythons_own
    def record(self, name: str, module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
        one = None
        # A file of the user's may have a library's name, such as datasets.py.
        file = libraries.file_of(module)
        is_own = file and not libraries.is_installed(file) and name not in libraries.FRAMEWORKS
        if self.wants(name) and not is_own:
            with self._or_else_stop():
                one = self._before(name, module)
        if one is None:
            execute(module)
            return
        path, self._busy = list(sys.path), True
        try:
            execute(module)
        finally:
            self._busy, self._variables = False, dict(os.environ)
            self._libraries_paths += [entry for entry in sys.path if entry not in path]
        with self._or_else_stop():
            self._after(one)

    def _before(self, name: str, module: ModuleType) -> Import:
        variables = changes(self._variables, os.environ)
        absent = libraries.NATIVE.difference(sys.modules) | libraries.NATIVE & {name}
        around = [frame for frame in frames() if frame.f_code.co_name == "<module>"]
        return Import(
            name=name,
            variables={k: v for k, v in variables.items() if not standby.is_given_late(k)},
            path=[str(entry) for entry in sys.path if entry not in self._libraries_paths],
            folder=os.getcwd(),
            obstacle=libraries.obstacle(name, module, self._cores),
            inside=[libraries.package_of(module_of(frame)) for frame in around],
            native=[] if self._is_training() or libraries.has_devices() else sorted(absent),
            script=libraries.file_of(sys.modules.get("__main__")),
            line=max((f.f_lineno for f in around if module_of(f) == "__main__"), default=0),
        )

    def _after(self, one: Import) -> None:
        one.native = [package for package in one.native if package in sys.modules]
        one.sources = _sources() if one.native else {}
        plain = {**vars(one), "variables": {}, "native": [], "sources": {}}
        along = [Import(**{**plain, "name": name}) for name in self._along]
        self._along.clear()
        write(self._path, [one, *along], "ab")
        self._left -= 1

    @contextlib.contextmanager
    def _or_else_stop(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # A record with a gap would mislead.
            self._left = 0


def frames() -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_machinery(frame: FrameType) -> bool:
    """Python's own for importing, or the hook's."""
    return module_of(frame).startswith(("importlib", "_frozen", libraries.package_of(__name__)))


def _sources() -> dict[str, tuple[int, ...]]:
    files = filter(None, map(libraries.file_of, list(sys.modules.values())))
    own = (file for file in files if not libraries.is_installed(file))
    return {os.path.abspath(file): libraries.stamp(file) for file in own}
