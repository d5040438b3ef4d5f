"""Puts the way that a command failed into a report's words. No I/O."""

from __future__ import annotations

import json
import re
import signal
from dataclasses import replace

from spmd_supervisor import wire
from spmd_supervisor.output import last_lines
from spmd_supervisor.wire import Fault

# What the frameworks say when the trouble is on another host.
_ABOUT_A_PEER = re.compile(
    r"Gloo .*failed|gloo/transport|[Cc]oordination ?[Ss]ervice|[Ss]hutdown barrier"
    r"|distributed service detected fatal errors|remote process exited|SLICE_FAILURE|^PeerError"
)


def is_about_a_peer(fault: Fault) -> bool:
    # An abort's reason is in the output before it. Other output may mention anything.
    aborted = fault.exit_code == shell_code(-signal.SIGABRT)
    return bool(_ABOUT_A_PEER.search(fault.detail if aborted else fault.summary))


def one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= wire.MAX_LINE else line[: wire.MAX_LINE - 3] + "..."


def shell_code(returned: int) -> int:
    return 128 - returned if returned < 0 else returned


def from_note(note: bytes) -> Fault | None:
    try:
        reason, time, exit_code, summary, detail = json.loads(note)
        fault = Fault(
            reason, time, exit_code, one_line(summary), last_lines(detail, wire.MAX_DETAIL)
        )
        return wire.decode(Fault, wire.encode(fault))
    except (ValueError, TypeError, AttributeError):
        return None


def from_exit(returned: int, now: float, *, out_of_memory: bool, exception: Fault | None) -> Fault:
    """`returned` is a non-zero exit code, or minus a signal."""
    code = shell_code(returned)
    if out_of_memory:
        return Fault(wire.OOM_KILLED, now, code, "killed for using too much memory")
    if returned < 0:
        name = next((known.name for known in signal.Signals if known == -returned), -returned)
        return Fault(wire.SIGNAL, now, code, f"killed by signal {name}")
    # A wrapper may have got over the exception, long ago or before another program was killed.
    if exception is not None and code <= 128 and now - exception.time < 60:
        return replace(exception, exit_code=code)
    return Fault(wire.EXIT_CODE, now, code, f"exit code {code}")


def interrupted(now: float) -> Fault:
    summary = "a training process was sent SIGTERM, so the hosts saved and stopped"
    return Fault(wire.INTERRUPTED, now, shell_code(-signal.SIGTERM), summary)


def cannot_run(program: str, error: OSError | ValueError, now: float) -> Fault:
    if isinstance(error, FileNotFoundError):
        fix = "check the first word of `command`, which no shell splits"
        return Fault(wire.CANNOT_RUN, now, 127, one_line(f"{program!r} was not found; {fix}"))
    return Fault(wire.CANNOT_RUN, now, 126, one_line(f"cannot run {program!r}: {error}"))
