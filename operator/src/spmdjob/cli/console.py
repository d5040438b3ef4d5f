"""Writing to the terminal. Results go to standard output, and what the command says to error."""

import contextlib
import json
import os
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from spmdjob.cli.exits import Unwritable
from spmdjob.cli.views.words import line

out = Console(soft_wrap=True, highlight=False)
err = Console(soft_wrap=True, highlight=False, stderr=True)


@dataclass
class _Footer:
    """Rows that stay below all else on the terminal, and are redrawn in place."""

    rows: str = ""

    def erasing(self) -> str:
        # A row at a time: tmux takes "erase below" on the top row as a page for its history.
        return "\x1b[1A\r\x1b[2K" * self.rows.count("\n")


_footer = _Footer()


def styled(text: Text, console: Console) -> str:
    """With colours if the console is a terminal that wants them."""
    with console.capture() as capture:
        console.print(text, end="")
    return capture.get()


def write(words: str, console: Console, *, footer: str | None = None) -> None:
    """`footer` replaces the rows that stay below, of which none may be as wide as the terminal.

    Raises Unwritable, once. Whatever is written after that is dropped.
    """
    if redraws(console):
        erasing, _footer.rows = _footer.erasing(), _footer.rows if footer is None else footer
        words = erasing + words + _footer.rows
    try:
        console.file.write(words)
        console.file.flush()
    except TimeoutError:
        raise  # That is --timeout's alarm.
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), console.file.fileno())
        if not isinstance(error, BrokenPipeError):
            remark(f"cannot write the output: {error.strerror}")
        raise Unwritable from error


def redraws(console: Console) -> bool:
    # Not `is_terminal`, which pipelines turn on to get colours.
    return console.file.isatty() and not console.is_dumb_terminal


def show(text: Text) -> None:
    write(styled(text, out), out)


def say(text: Text) -> None:
    with even_if_unread():
        write(styled(text, err), err)


def remark(words: str) -> None:
    say(line(f"spmdjob: {words}", "dim"))


def show_json(value: object, *, one_line: bool = False) -> None:
    write(json.dumps(value, indent=None if one_line else 2) + "\n", out)


def width() -> int | None:
    """None if the output is piped, where nothing is cut to fit."""
    return out.width if out.is_terminal else None


def even_if_unread() -> contextlib.AbstractContextManager[None]:
    """Neither `head` nor a full disk may keep a job's verdict from its exit code."""
    return contextlib.suppress(Unwritable)
