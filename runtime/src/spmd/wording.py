"""Phrases that several messages share."""

import socket

_NAMES_SHOWN = 4


def name_process(process: int) -> str:
    """One that runs on this host."""
    return f"process {process} on {socket.gethostname()}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def name_some(names: list[str], separator: str = ", ") -> str:
    more = len(names) - _NAMES_SHOWN
    return separator.join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def nearest_multiples(size: int, divisor: int) -> str:
    below = size - size % divisor
    return f"{below} or {below + divisor}" if below else str(divisor)
