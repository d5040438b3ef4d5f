"""Runs a local job at a terminal, where Ctrl-C or a time limit suspends it."""

import asyncio
import contextlib
import signal

from spmdjob.control.loop import Loop
from spmdjob.local.backend import LocalBackend


async def run_until_stopped(backend: LocalBackend, timeout: float | None) -> bool:
    """Returns whether it was the time limit that stopped the job."""
    events, timed_out = asyncio.get_running_loop(), False

    def time_out() -> None:
        nonlocal timed_out
        if not backend.job.spec.suspend:
            timed_out = True
            backend.suspend()

    if timeout is not None:
        events.call_later(timeout, time_out)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # nohup
            events.add_signal_handler(number, backend.suspend)
    with contextlib.closing(backend):
        await Loop(backend).run()
    return timed_out
