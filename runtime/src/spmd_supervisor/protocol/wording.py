"""Fits text into a report's fields, and reads what a framework's error says. No I/O."""

from __future__ import annotations

import re
import signal
from dataclasses import replace

from spmd_supervisor.protocol import wire

# What the frameworks say when another host has failed.
_ABOUT_A_PEER = re.compile(
    r"Gloo .*failed|gloo/transport|[Cc]oordination ?[Ss]ervice|[Ss]hutdown barrier"
    r"|distributed service detected fatal errors|remote process exited|SLICE_FAILURE|^PeerError"
)
# The exit code for a signal whose number a wrapper has hidden.
SOME_SIGNAL = 128
_ABORTED = 128 + signal.SIGABRT
# A supervisor's remark before each attempt but the first.
ATTEMPT_STARTS = "attempt {} starts"
_MARK = re.compile("spmdjob: " + ATTEMPT_STARTS.format(r"(\d{1,10})") + "$")


def one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= wire.MAX_LINE else line[: wire.MAX_LINE - 3] + "..."


def last_lines(text: str, limit: int) -> str:
    """At most `limit` characters from the end, starting at a line's start where there is one."""
    text = text.rstrip()
    if len(text) <= limit:
        return text
    return text[-limit:].partition("\n")[2] or text[-limit:]


def attempt_mark(text: str) -> int | None:
    """It may follow a line that a killed process left unfinished."""
    found = _MARK.search(text) if text.endswith(" starts") else None
    return int(found[1]) if found else None


def classified(failure: wire.Failure) -> wire.Failure:
    """With `about_a_peer` set. A supervisor does this, and so does the reader of an older one."""
    if failure.about_a_peer is not None:
        return failure
    # An abort's reason is in the output before it. Other output may mention anything.
    may_have_aborted = (failure.reason, failure.exit_code) == (wire.SIGNAL, SOME_SIGNAL)
    words = failure.detail if failure.exit_code == _ABORTED or may_have_aborted else failure.summary
    return replace(failure, about_a_peer=bool(_ABOUT_A_PEER.search(words)))
