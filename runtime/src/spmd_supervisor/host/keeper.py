"""The supervisor's parent. It keeps the log, ends all that the supervisor leaves, and notes how.

It has a session of its own, so nothing that happens to an ssh connection reaches it. If it is
killed, the supervisor sees its input close, and ends everything.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
import time
import traceback
from typing import NoReturn

from spmd_supervisor.command import processes
from spmd_supervisor.host import logbook, occupancy
from spmd_supervisor.host.folder import JobFolder
from spmd_supervisor.host.frames import Refused

# Asks it to end at once. SIGTERM is passed on, as the machine's notice that it is going down.
END_SIGNAL = signal.SIGUSR1
_EXIT_SECONDS = 2
_SHUTDOWN_SECONDS = 0.5
_CHUNK = 64 * 1024


def keep(path: str, listener: int) -> int:
    """It has also inherited the machine's lock."""
    folder = JobFolder(path)
    state = folder.state()
    processes.adopt_orphans()
    (life, lifeline), (out, its_out), (err, its_err) = os.pipe(), os.pipe(), os.pipe()
    if (supervisor := os.fork()) == 0:
        os.close(lifeline)
        _become_the_supervisor(folder, listener, (life, its_out, its_err))
    for descriptor in (life, its_out, its_err, listener):
        os.close(descriptor)

    writer = logbook.Writer(folder.logs, state["instance"]["attempt"])
    copying = threading.Thread(target=_copy, args=([err, out], writer), daemon=True)
    copying.start()
    code = _await(supervisor, lifeline)
    _end_the_rest()
    copying.join()
    folder.clear_scratch()
    if code == -signal.SIGKILL:
        time.sleep(_SHUTDOWN_SECONDS)  # If the machine is going down, our turn comes next.
    with contextlib.suppress(Refused), folder.editing(state["uid"]) as latest:
        latest["instance"]["code"] = code
    return 0


def _become_the_supervisor(folder: JobFolder, listener: int, streams: tuple[int, ...]) -> NoReturn:
    code = 1
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        from spmd_supervisor.host.unattended import supervise

        code = supervise(folder, listener)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _await(supervisor: int, lifeline: int) -> int:
    def end(*_: object) -> None:
        signal.signal(END_SIGNAL, signal.SIG_IGN)
        os.close(lifeline)
        signal.alarm(_EXIT_SECONDS)

    signal.signal(END_SIGNAL, end)
    signal.signal(signal.SIGALRM, lambda *_: processes.send([supervisor], signal.SIGKILL))
    signal.signal(signal.SIGTERM, lambda *_: processes.send([supervisor], signal.SIGTERM))
    while (ended := os.wait())[0] != supervisor:
        pass
    for number in (END_SIGNAL, signal.SIGALRM, signal.SIGTERM):  # Its number may go to another.
        signal.signal(number, signal.SIG_IGN)
    return os.waitstatus_to_exitcode(ended[1])


def _end_the_rest() -> None:
    """One that cannot be killed may hold the device, so the machine stays taken until it ends."""
    while left := processes.of_command(processes.parents()):
        processes.send(left, signal.SIGKILL)
        time.sleep(0.01)
        list(processes.reap())
    occupancy.sweep(os.environ[occupancy.MARK_VARIABLE])


def _copy(streams: list[int], writer: logbook.Writer) -> None:
    """Standard error first, which has the line that begins an attempt."""
    while streams:
        for stream in select.select(streams, [], [])[0]:
            writer.write(stream, chunk := os.read(stream, _CHUNK))
            if not chunk:
                streams.remove(stream)
