"""Gets a progress bar through a container's log, which passes on only whole lines. No I/O.

A line that is being redrawn with carriage returns is broken off about once a second, with a mark
that tells `spmdjob logs` that it is unfinished. It goes on in a new line, which starts with a
carriage return and the text as last drawn. So each line of the log reads as a terminal would show
it, and no byte is lost.
"""

from __future__ import annotations

# A backspace in the first column does nothing, so a terminal hides it and no program writes it.
BREAK = b"\r\b\n"
_SECONDS = 1.0
_LONGEST_DRAWING = 4096


class Redraws:
    """Of one stream."""

    def __init__(self) -> None:
        # The end of the unfinished line, from the carriage return before its last text.
        self._drawn = b""
        self._broken_off = False
        self._next_break = 0.0

    @property
    def is_mid_line(self) -> bool:
        return bool(self._drawn)

    def passing(self, chunk: bytes, now: float) -> bytes:
        """What to write for this chunk."""
        written = b"\r" + self._drawn.lstrip(b"\r") + chunk if self._broken_off else chunk
        if b"\n" in chunk or not self._drawn:
            self._next_break = max(self._next_break, now + _SECONDS / 4)
        line = (self._drawn + chunk).rpartition(b"\n")[2]
        start = max(line.rstrip(b"\r").rfind(b"\r"), 0)
        self._drawn, self._broken_off = line[start:][-_LONGEST_DRAWING:], False
        return written

    def break_at(self) -> float | None:
        """When to break the line off, if it is being redrawn."""
        waits = b"\r" in self._drawn and self._drawn.strip(b"\r") and not self._broken_off
        return self._next_break if waits else None

    def breaking(self, now: float) -> bytes:
        """What to write now, which is nothing until it is time."""
        due = self.break_at()
        if due is None or now < due:
            return b""
        self._broken_off, self._next_break = True, now + _SECONDS
        return BREAK
