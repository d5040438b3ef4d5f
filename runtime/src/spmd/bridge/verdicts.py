"""What to say of hosts that do not do the same thing. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from spmd.bridge.whereabouts import ENDED, WAITS
from spmd.wording import name_some

RUNS = "runs"


class Stand(NamedTuple):
    """What a host does when the job's next program is due."""

    state: str
    line: str = ""
    program: str = ""


def divergence(stands: Sequence[Stand], names: Sequence[str]) -> str | None:
    """None if all the hosts run one program, from whichever lines."""
    if len({(stand.state, stand.program) for stand in stands}) == 1:
        return None
    groups: dict[Stand, list[str]] = {}
    for stand, name in zip(stands, names):
        groups.setdefault(stand, []).append(name)
    programs: list[str] = []
    clauses = []
    # The fewest first, since they are most likely the ones to look at.
    for stand, hosts in sorted(groups.items(), key=lambda group: len(group[1])):
        s = "s" * (len(hosts) == 1)
        if stand.state == ENDED:
            deed = f"{'has' if s else 'have'} ended"
        elif stand.state == WAITS:
            deed = f"wait{s} for the other hosts"
        else:
            which = "the same" if stand.program in programs else "another" if programs else "a"
            programs.append(stand.program)
            deed = f"run{s} {which} program"
        clauses.append(f"{name_some(hosts)} {deed}{' at ' * bool(stand.line)}{stand.line}")
    return (
        f"hosts must run the same programs, but {name_some(clauses, '; ')}. "
        "Read a tensor (item, cpu, print) on every host or on none, and give all the same shapes"
    )


def unequal_copies(copies: Sequence[dict[str, int]], names: Sequence[str]) -> str | None:
    """From each host's checksums of the inputs that every device is meant to hold whole."""
    for tensor, first in copies[0].items():
        if others := [name for name, own in zip(names, copies) if own.get(tensor, first) != first]:
            return (
                f"a {tensor.partition(' ')[2]} tensor is not sharded, so every host must give it "
                f"the same values, but those of {name_some(others)} differ from those of "
                f"{names[0]}. Seed all hosts alike, and feed rows through a Loader or feed()"
            )
    return None
