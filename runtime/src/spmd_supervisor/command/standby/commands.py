"""Which commands may be started ahead of their attempt, and for which attempt. No I/O.

A standby is the command itself, which nothing can hold back until Python starts. So all that comes
before Python must leave no trace and read no file, and nothing may come after it.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from spmd_supervisor.command.environment import Copy
from spmd_supervisor.protocol import standby

_PYTHON = re.compile(r"python[\d.]*")
_OPTION = re.compile(r"-(?P<flags>[^cmWX-]*)(?P<last>[cmWX]?)")
_SHELLS = ("sh", "bash", "dash", "ash")
_SHELL_OPTIONS = re.compile(r"((-[eu]+|-[eu]*o pipefail) )*-[eu]*c[eu]*")
# The name ends where it must, or a match that fails would try every shorter one.
_NAME = r"[A-Za-z_]\w*(?!\w)|[\d@]|\{\w+(?::?-[\w./:-]*)?\}"
_VARIABLE = rf"\$(?!\{{?(?:S?RANDOM|SECONDS|EPOCH|BASHPID))(?:{_NAME})"
_WORD = rf"""(?:'[^']*'|"(?:[^"`$\\]|\\.|{_VARIABLE})*"|\\[^\n]|[\w@%+=:,./~-]|{_VARIABLE})+"""
_TOKEN = re.compile(rf"(?:[ \t]|\\\n)+|#[^\n]*|2>&1(?=\s|$)|(?P<end>&&|;|\n)|(?P<word>{_WORD})")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_TRACELESS = re.compile(r"cd [^-].*|export \w.*|unset .+|(ulimit -\w+|umask) \w+")
_SET = re.compile(r"set( -[eu]+| -[eu]*o pipefail)+")


class Seen(NamedTuple):
    """The word that starts Python, or else why a standby cannot see through the command."""

    python: str = ""
    obstacle: str = ""


def see_through(command: Sequence[str], env: Mapping[str, str]) -> Seen:
    if os.path.basename(command[0]) not in _SHELLS:
        return _python_in(command)
    places = range(2, len(command))
    place = next((i for i in places if _SHELL_OPTIONS.fullmatch(" ".join(command[1:i]))), None)
    if place is None or "BASH_ENV" in env:
        return Seen(obstacle=f"{command[0]} runs a file, which must not be run ahead of time")
    return _python_in_script(command[place])


def _python_in_script(text: str) -> Seen:
    statements: list[list[str]] = [[]]
    place = 0
    while place < len(text):
        if (token := _TOKEN.match(text, place)) is None:
            rest = text[place:].partition("\n")[0][:40]
            return Seen(obstacle=f"the shell command cannot be started ahead of time, for {rest!r}")
        if token["end"]:
            statements.append([])
        elif token["word"]:
            statements[-1].append(token["word"])
        place = token.end()
    *before, last = [words for words in statements if words] or [[""]]
    for words in before:
        line = " ".join(words)
        if not (
            all(map(_ASSIGNMENT.match, words)) or _TRACELESS.fullmatch(line) or _SET.fullmatch(line)
        ):
            return Seen(obstacle=f"the shell runs {words[0]!r} and then another command")
    return _python_in(last)


def _python_in(words: Sequence[str]) -> Seen:
    ahead = ("exec", "env", "/usr/bin/env")
    rest = list(itertools.dropwhile(lambda w: w in ahead or _ASSIGNMENT.match(w), words))
    program, *arguments = rest or words
    if not _PYTHON.fullmatch(os.path.basename(program)):
        return Seen(obstacle=f"the command starts {program!r}, which is not Python")
    if option := _option_without_the_hook(arguments):
        return Seen(obstacle=f"with {option}, Python may run without the start-up hook")
    return Seen(python=program)


def _option_without_the_hook(arguments: Sequence[str]) -> str:
    """Nothing would then hold the standby back. A shell's variable may be any option."""
    words = (re.sub(r"""['"\\]""", "", word) for word in arguments)
    for word in words:
        if word.startswith("$") and not word.endswith(".py"):
            return word
        if (option := _OPTION.match(word)) is None:
            break
        if set(option["flags"]) & set("IES$"):
            return word
        if option["last"] in ("c", "m"):
            break
        if (option["last"] and option.end() == len(word)) or word.startswith("--check"):
            next(words, "")  # The option's value.
    return ""


class Release(NamedTuple):
    """What a standby must be told to become this attempt's process, or why it cannot."""

    variables: dict[str, str | None]
    # Counted from the end.
    words: list[tuple[int, str]]
    obstacle: str


def release(foreseen: Copy, wanted: Copy) -> Release:
    (old_command, old), (command, new) = foreseen, wanted
    variables = {
        name: new.get(name) for name in sorted({*old, *new}) if old.get(name) != new.get(name)
    }
    pairs = enumerate(zip(old_command, command), -len(command))
    words = [(place, word) for place, (old_word, word) in pairs if old_word != word]
    is_wrapped = not _PYTHON.fullmatch(os.path.basename(command[0]))
    obstacle = "the command is not the same in every attempt" if words and is_wrapped else ""
    for name in variables:
        # A wrapper has used the old value already.
        if not standby.is_given_late(name) or (is_wrapped and any(name in w for w in command)):
            obstacle = f"{name} is not known until the attempt starts"
    return Release(variables, words, obstacle)
