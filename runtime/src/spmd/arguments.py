"""Checks of what a script passes in."""

from __future__ import annotations

import numbers


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}; use a whole number, {least} or more")
    return int(value)


def whole_number_or_none(name: str, value: object, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least)
