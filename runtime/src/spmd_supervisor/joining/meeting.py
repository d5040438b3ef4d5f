"""How long a job's processes wait for the last of them to arrive.

Both frameworks would give up after five minutes, which one host's imports or downloads can take.
"""

from __future__ import annotations

import time
from collections.abc import Mapping

VARIABLE = "SPMD_MEETING_SECONDS"
FIX = f"raise progress.firstStepTimeoutSeconds or, without spmdjob, {VARIABLE}"
_USUAL_SECONDS = 1800
_FRAMEWORKS_SECONDS = 300
# Time for the stall report, which names the late host, where a timeout blames one that waited.
_REPORT_SECONDS = 60
# In milliseconds, this still fits in 32 bits.
_MOST_SECONDS = 2_000_000
_LISTENER_SECONDS = 10


def seconds_within(allowance: float) -> int:
    """For a job with this allowance for start-up. Zero means that none is known."""
    return max(_FRAMEWORKS_SECONDS, int(allowance or _USUAL_SECONDS) + _REPORT_SECONDS)


def seconds(env: Mapping[str, str]) -> int:
    text = env.get(VARIABLE) or str(_USUAL_SECONDS)
    if not text.isdecimal() or not int(text):
        raise ValueError(f"{VARIABLE} is {text!r}; set it to a whole number of seconds above 0")
    return min(int(text), _MOST_SECONDS)


def await_listener(address: str) -> None:
    """All hosts start at once, so most dial too early, and a framework then backs off for up to a
    second or more. Whatever is wrong for longer than this is left for it to report."""
    import socket

    host, _, port = address.rpartition(":")
    began = time.monotonic()
    while (waited := time.monotonic() - began) < _LISTENER_SECONDS:
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=1).close()
        except ConnectionRefusedError:
            # Warm hosts are milliseconds apart, and a cold one is seconds behind.
            time.sleep(0.002 + waited / 10)
        except (OSError, ValueError, OverflowError):
            return
        else:
            return
