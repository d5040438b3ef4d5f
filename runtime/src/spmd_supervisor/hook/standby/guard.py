"""Keeps a script's first lines from taking effect twice.

A script that sets a variable may set another value this time, and its standby must then start
afresh. That is harmless until the script has printed, written or started something. So if it is
about to, and may yet set a variable before it imports the framework, it starts afresh at once.
"""

from __future__ import annotations

import ast
import math
import re
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, NoReturn

from . import record
from .reveal import Hidden

_SETTERS = ("update", "setdefault", "pop", "popitem", "clear", "__setitem__", "__delitem__")
# Built-in functions and methods, by name. A wrong match only costs a cold start.
_EFFECTS = frozenset(
    {
        *("print", "write", "writelines", "writev", "pwrite", "truncate", "ftruncate", "dump"),
        *("mkdir", "rmdir", "rename", "unlink", "link", "symlink", "mkfifo", "sendfile", "flock"),
        *("system", "fork", "fork_exec", "posix_spawn", "posix_spawnp", "kill", "killpg"),
        *("connect", "connect_ex", "sendto", "start_new_thread", "start_joinable_thread"),
    }
)
# These names mean something harmless on a list or a string.
_EFFECTS_OF_OS = frozenset({"open", "remove", "replace"})
_WRITING = re.compile(r"[wxa][bt+]*")


def last_setting_line(source: str | bytes, before: int, changed: Collection[str]) -> float:
    """The last line of a script, before this one, that may change a variable. Zero means none.

    It is infinite if that cannot be told, as when the last attempt `changed` one that the script's
    own text does not account for.
    """
    last, named = 0.0, set()
    for statement in ast.parse(source).body:
        if statement.lineno <= before and any(map(_sets_a_variable, ast.walk(statement))):
            runs_later = isinstance(
                statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
            )
            last = max(last, math.inf if runs_later else statement.end_lineno or math.inf)
            for node in ast.walk(statement):
                named.add(
                    node.value if isinstance(node, ast.Constant) else getattr(node, "arg", "")
                )
    return last if named.issuperset(changed) else math.inf


def _sets_a_variable(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return _is_environ(node.value) and not isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.AugAssign):
        return _is_environ(node.target)
    return isinstance(node, ast.Attribute) and node.attr in _SETTERS and _is_environ(node.value)


def _is_environ(node: ast.AST) -> bool:
    return getattr(node, "attr", getattr(node, "id", "")) in ("environ", "environb")


class Guard:
    def __init__(
        self, hidden: Hidden, last_line: float, why: str, start_afresh: Callable[[str], NoReturn]
    ) -> None:
        """`why` says what makes the variables uncertain until the script is past `last_line`."""
        self._hidden, self._last_line = hidden, last_line
        self._why, self._start_afresh = why, start_afresh
        self._script: FrameType | None = None
        # Nothing that the script has done so far can be seen.
        self.is_watching = last_line > 0
        if self.is_watching:
            sys.setprofile(self._watch)

    def _watch(self, frame: FrameType, event: str, function: Any) -> None:
        if self._script is None and record.module_of(frame) == "__main__":
            self._script = frame
        if not self._hidden.native_import:
            self._stop()
        elif self._script is not None and (self._script.f_lineno or 0) > self._last_line:
            if reason := self._hidden.foreseen_difference():
                self._start_afresh(reason)
            self._stop()
        elif event == "c_call" and _has_an_effect(function, frame):
            where = "" if self._script is None else f" at line {self._script.f_lineno}"
            self._start_afresh(
                f"the script calls {function.__name__}(){where} before it imports "
                f"{self._hidden.native_import}, and {self._why}; move that call below the imports"
            )

    def _stop(self) -> None:
        self.is_watching, self._script = False, None
        sys.setprofile(None)


def _has_an_effect(function: Any, caller: FrameType) -> bool:
    name = function.__name__
    if name in _EFFECTS_OF_OS and function.__module__ == "posix":
        has_one = True
    elif name == "open":
        # Its arguments cannot be seen, so look at the modes that its caller has to hand.
        texts = (*caller.f_code.co_consts, caller.f_locals.get("mode"))
        has_one = any(isinstance(text, str) and _WRITING.fullmatch(text) for text in texts)
    else:
        has_one = name in _EFFECTS
    # Python writes bytecode, and the hook its notes.
    return has_one and not record.is_machinery(caller)
