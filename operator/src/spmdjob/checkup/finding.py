"""The outcome of one check."""

from dataclasses import dataclass
from enum import StrEnum


class Result(StrEnum):
    OK = "ok"
    # Worth knowing, but a job will run.
    NOTE = "note"
    GAP = "gap"
    UNCHECKED = "unchecked"


@dataclass(frozen=True)
class Finding:
    check: str
    result: Result
    message: str
    # Commands stand on lines of their own, indented.
    fix: str = ""


def forbidden(check: str, what: str) -> Finding:
    fix = "Have someone with that right run this command."
    return Finding(check, Result.UNCHECKED, f"you may not {what}", fix)
