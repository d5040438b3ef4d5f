"""How this process was started, so that it can be started in the same way again."""

from __future__ import annotations

import os
import posix
import sys
from typing import NoReturn


class Start:
    def __init__(self) -> None:
        self.words = _entries("/proc/self/cmdline")
        # Not os.environ, to which Python may have added a locale.
        entries = (entry.partition("=") for entry in _entries("/proc/self/environ"))
        self._variables = {name: value for name, _, value in entries}
        # A shell's `cd` may have gone through a link, which may later lead elsewhere.
        self._here, named = os.getcwd(), self._variables.get("PWD", "")
        self._folder = named if named and os.path.realpath(named) == self._here else self._here
        self._output = {stream: os.dup(stream) for stream in (1, 2)}

    def amend(self, variables: dict[str, str | None], words: list[tuple[int, str]]) -> None:
        amended = {**self._variables, **variables}
        self._variables = {name: value for name, value in amended.items() if value is not None}
        for place, word in words:
            self.words[place] = word

    def go_back(self) -> None:
        os.chdir(self._here)

    def moved(self) -> str:
        """Why the working folder is not the one that a new process would have, if it is not."""
        if os.path.isdir(self._folder) and not os.path.samefile(".", self._folder):
            self._here = self._folder
            return f"{self._folder} has been replaced"
        return ""

    def let_go_of_output(self) -> None:
        while self._output:
            os.close(self._output.popitem()[1])

    def again(self, variable: str, value: str | None) -> NoReturn:
        """With this one variable changed."""
        for stream, original in self._output.items():
            os.dup2(original, stream)
        self.go_back()
        self.amend({variable: value}, [])
        # Not by way of `os`, where the hook would note that this program has ended.
        posix.execve(sys.executable, self.words, self._variables)


def _entries(path: str) -> list[str]:
    with open(path, "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]
