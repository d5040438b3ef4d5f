"""What an import leaves outside its own modules. A standby takes that back, to leave it later."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

from ...joining.uncaught import flush_output
from ...protocol import notes
from . import record

_STREAMS = (1, 2)


class Traces:
    def __init__(self) -> None:
        self._folder = os.environ[notes.FOLDER_VARIABLE]
        self.variables: dict[str, str | None] = {}
        self.path: list[str] = []
        self._output: dict[int, bytes] = {}
        self._warnings: list[tuple[Any, ...]] = []
        self._importer: str | None = None
        self._filters: list[Any] = []
        self._handlers: list[logging.Handler] = []
        self._loggers: list[str] = []

    @contextlib.contextmanager
    def watching(self, importer: str) -> Iterator[None]:
        """`importer` names the module that stands in for the script."""
        warnings.filterwarnings("always", module=re.escape(importer))
        self._importer, (added, *_) = sys.modules[importer].__file__, warnings.filters
        variables, path, filters = dict(os.environ), list(sys.path), list(warnings.filters)
        handlers, loggers = list(logging.root.handlers), set(logging.root.manager.loggerDict)
        with self._holding_warnings(), self._holding_output():
            yield
        _set_filters([one for one in warnings.filters if one != added])
        self.variables = record.changes(variables, os.environ)
        self.path = [entry for entry in sys.path if entry not in path]
        self._filters = [one for one in warnings.filters if one not in filters]
        self._handlers = [one for one in logging.root.handlers if one not in handlers]
        self._loggers = [name for name in logging.root.manager.loggerDict if name not in loggers]

    def take_back(self) -> None:
        """But for the variables and the path, which their owner puts back whole."""
        _set_filters([one for one in warnings.filters if one not in self._filters])
        for handler in self._handlers:
            logging.root.removeHandler(handler)

    def leave(self) -> None:
        record.apply(self.variables)
        sys.path += [entry for entry in self.path if entry not in sys.path]
        # torch_xla calls logging.basicConfig(), which gives way to the script's own.
        if not logging.root.handlers:
            logging.root.handlers += self._handlers
        for name in self._loggers:  # The script's dictConfig() has turned off those that it found.
            logging.root.manager.loggerDict[name].disabled = False  # type: ignore[union-attr]
        for stream, output in self._output.items():
            with contextlib.suppress(OSError), open(stream, "wb", closefd=False) as file:
                file.write(output)
        for message, category, file, line in self._warnings:
            if file == self._importer:
                script = next(frame for frame in record.frames() if not record.is_machinery(frame))
                place = script.f_code.co_filename, script.f_lineno, record.module_of(script)
                warnings.warn_explicit(message, category, *place)
            else:
                warnings.warn_explicit(message, category, file, line)
        _set_filters(self._filters + [one for one in warnings.filters if one not in self._filters])

    @contextlib.contextmanager
    def _holding_warnings(self) -> Iterator[None]:
        """They are raised again later, so that the script's filters judge them."""

        def hold(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
            if holding:
                self._warnings.append((message, category, filename, lineno))
            else:  # A library has kept this function, to call it from its own.
                show(message, category, filename, lineno, *rest)

        show, holding = warnings.showwarning, True
        warnings.showwarning = hold  # type: ignore[assignment]
        yield
        holding = False
        if warnings.showwarning is hold:
            warnings.showwarning = show

    @contextlib.contextmanager
    def _holding_output(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for stream in _STREAMS:
                held = stack.enter_context(tempfile.TemporaryFile(dir=self._folder))
                stack.callback(self._put_back, stream, os.dup(stream), held)
                os.dup2(held.fileno(), stream)
            yield

    def _put_back(self, stream: int, original: int, held: Any) -> None:
        flush_output()
        os.dup2(original, stream)
        os.close(original)
        held.seek(0)
        if output := held.read():
            self._output[stream] = output


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]
