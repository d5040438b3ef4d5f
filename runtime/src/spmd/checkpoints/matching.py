"""Which leaf of another run's checkpoint goes to which leaf of a state. No I/O.

Every leaf of the state is either given one, or was named as fresh by the user. A *part* is a dotted
name, and stands for every leaf under it. The part "" is everything.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from spmd.checkpoints.listing import NONE, LeafInfo, Leaves
from spmd.wording import name_some


class Request(NamedTuple):
    part: str
    fresh: list[str]
    rename: dict[str, str]


def request_of(
    part: str | None, fresh: str | Iterable[str], rename: Mapping[str, str] | None
) -> Request:
    names = list(fresh) if isinstance(fresh, Iterable) and not isinstance(fresh, str) else [fresh]
    pairs = dict(rename or {})
    given = {"part": [] if part is None else [part], "fresh": names}
    for argument, values in {**given, "rename": [*pairs, *pairs.values()]}.items():
        if wrong := [value for value in values if not isinstance(value, str)]:
            raise TypeError(
                f"{argument} has {wrong[0]!r:.60}; use a dotted name, like 'model.head'"
            )
    return Request(part or "", sorted(names), dict(sorted(pairs.items())))


class Match(NamedTuple):
    # For each leaf of the state that is to be loaded, its name in the checkpoint.
    sources: dict[str, str]
    # The checkpoint's leaves that have no place, though their neighbours have.
    left_over: list[str]

    def passes(self) -> list[dict[str, str]]:
        """From the checkpoint's names to the state's. A reader fills one place with each leaf."""
        passes: list[dict[str, str]] = []
        for name, source in self.sources.items():
            if all(source in earlier for earlier in passes):
                passes.append({})
            next(each for each in passes if source not in each)[source] = name
        return passes


def match(
    here: Leaves,
    there: Leaves,
    request: Request,
    source: object,
    unwrapped: Callable[[str], str] = str,
) -> Match:
    """`unwrapped` gives a second name, which a leaf had before a library wrapped its module."""
    offered = names_in(request.part, there, source)
    is_fresh = _fresh_test(request.fresh, here, unwrapped)
    for part in request.rename:
        if all(_within(part, name) is None for name in here):
            raise ValueError(f"rename has {part!r}, but the state has {_nearest(part, here)}")
    sources, faults = {}, []
    for name, leaf in here.items():
        if is_fresh(name):
            continue
        wanted = [_renamed(each, request.rename) for each in (name, unwrapped(name))]
        found = next((offered[each] for each in wanted if each in offered), None)
        if found is None:
            if leaf != NONE:
                faults.append(f"{name} is missing there")
        elif there[found].shape == leaf.shape and _is_a_number(there[found]) >= _needs_one(leaf):
            sources[name] = found
        else:
            faults.append(f"{name} is {_shown(there[found])} there and {_shown(leaf)} here")
    if faults:
        where = f"its {request.part}" if request.part else "it"
        raise ValueError(
            f"{source} cannot fill the state: {name_some(faults, '; ')}. There, {where} has "
            f"{_parts(offered)}. Name what should stay as initialised in fresh=, or say where it "
            "is with part= or rename="
        )
    if not sources:
        raise ValueError(f"nothing is left to load from {source}; name fewer leaves in fresh=")
    # Without `part`, it is usual to leave a whole top-level part behind, such as the optimizer.
    taken = set(sources.values())
    opened = {name.partition(".")[0] for name in taken}
    left_over = [
        full
        for name, full in offered.items()
        if full not in taken and full.partition(".")[0] in opened
        if not is_fresh(name) and there[full] != NONE
    ]
    return Match(sources, left_over)


def names_in(part: str, names: Iterable[str], source: object) -> dict[str, str]:
    """The full name of each leaf in a part, by its name within the part."""
    names = list(names)
    found = {inner: name for name in names if (inner := _within(part, name)) is not None}
    if part and not found:
        raise ValueError(f"part is {part!r}, but {source} has {_nearest(part, names)}")
    return found


def refuse_lossy(source: object, casts: Iterable[tuple[str, object, object]]) -> None:
    if lossy := [f"{name} from {old} to {new}" for name, old, new in casts]:
        raise ValueError(
            f"loading {source} would cast {name_some(lossy)}, which changes values; give the "
            "state the same dtypes, or pass load_from() allow_cast=True"
        )


def _fresh_test(
    fresh: list[str], here: Leaves, unwrapped: Callable[[str], str]
) -> Callable[[str], bool]:
    def fits(pattern: str, name: str) -> bool:
        expression = ".*".join(map(re.escape, pattern.split("*"))) + r"(\.|\Z)"
        return any(re.match(expression, each, re.DOTALL) for each in (name, unwrapped(name)))

    for pattern in fresh:
        if not any(fits(pattern, name) for name in here):
            raise ValueError(f"fresh has {pattern!r}, but the state has {_nearest(pattern, here)}")
    return lambda name: any(fits(pattern, name) for pattern in fresh)


def _within(part: str, name: str) -> str | None:
    if not part:
        return name
    return name[len(part) + 1 :] if f"{name}.".startswith(f"{part}.") else None


def _renamed(name: str, rename: Mapping[str, str]) -> str:
    for part in sorted(rename, key=len, reverse=True):
        if (rest := _within(part, name)) is not None:
            return ".".join(filter(None, [rename[part], rest]))
    return name


def _is_a_number(leaf: LeafInfo) -> bool:
    return leaf.dtype not in ("NoneType", "str", "bytes")


def _needs_one(leaf: LeafInfo) -> bool:
    """An array does. Any plain value may take another's place."""
    return _is_a_number(leaf) and leaf.dtype not in ("int", "float", "bool")


def _shown(leaf: LeafInfo) -> str:
    return f"{leaf.dtype}{list(leaf.shape) or ''}"


def _parts(names: Iterable[str]) -> str:
    return f"the parts {name_some(list(dict.fromkeys(n.partition('.')[0] for n in names)))}"


def _nearest(part: str, names: Iterable[str]) -> str:
    names = list(names)
    known = {".".join(n.split(".")[: i + 1]) for n in names for i in range(n.count(".") + 1)}
    close = sorted((name for name in known if name.endswith(f".{part}")), key=len)
    close = close or difflib.get_close_matches(part, known, 1)
    return f"only {_parts(names)}" + (f". Did you mean {close[0]!r}?" if close else "")
