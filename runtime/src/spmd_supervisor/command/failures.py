"""Puts the way that a command failed into a report's words. No I/O."""

from __future__ import annotations

import json
import signal
from dataclasses import replace

from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.wire import Failure
from spmd_supervisor.protocol.wording import SOME_SIGNAL, last_lines, one_line

_OUT_OF_MEMORY = "killed for using too much memory"


def shell_code(returned: int) -> int:
    return 128 - returned if returned < 0 else returned


def from_note(note: bytes) -> Failure | None:
    try:
        reason, time, exit_code, summary, detail = json.loads(note)
        failure = Failure(
            reason, time, exit_code, one_line(summary), last_lines(detail, wire.MAX_DETAIL)
        )
        return wire.decode(Failure, wire.encode(failure))
    except (ValueError, TypeError, AttributeError):
        return None


def from_exit(
    returned: int, now: float, *, out_of_memory: bool, exception: Failure | None
) -> Failure:
    """`returned` is a non-zero exit code, or minus a signal."""
    code = shell_code(returned)
    if out_of_memory:
        return Failure(wire.OOM_KILLED, now, code, _OUT_OF_MEMORY)
    if returned < 0:
        name = next((known.name for known in signal.Signals if known == -returned), -returned)
        return Failure(wire.SIGNAL, now, code, f"killed by signal {name}")
    # A wrapper may have got over the exception, long ago or before another program was killed.
    if exception is not None and code <= 128 and now - exception.time < 60:
        return replace(exception, exit_code=code)
    return Failure(wire.EXIT_CODE, now, code, f"exit code {code}")


def vanished(now: float, *, out_of_memory: bool) -> Failure:
    if out_of_memory:
        return Failure(wire.OOM_KILLED, now, shell_code(-signal.SIGKILL), _OUT_OF_MEMORY)
    summary = "the trainer was killed or crashed in native code, though its wrapper exited 0"
    return Failure(wire.SIGNAL, now, SOME_SIGNAL, summary)


def interrupted(now: float) -> Failure:
    summary = "a training process was sent SIGTERM, so the hosts saved and stopped"
    return Failure(wire.INTERRUPTED, now, shell_code(-signal.SIGTERM), summary)


def cannot_run(program: str, error: OSError | ValueError, now: float, *, exists: bool) -> Failure:
    if isinstance(error, FileNotFoundError) and exists:
        fix = "its #! line names an interpreter that is missing, or has a Windows line ending"
        return Failure(wire.CANNOT_RUN, now, 126, one_line(f"cannot run {program!r}: {fix}"))
    if isinstance(error, FileNotFoundError):
        fix = "check the first word of `command`, which no shell splits"
        return Failure(wire.CANNOT_RUN, now, 127, one_line(f"{program!r} was not found; {fix}"))
    return Failure(wire.CANNOT_RUN, now, 126, one_line(f"cannot run {program!r}: {error}"))
