"""`--host` and `--slice`. No I/O."""

import re

from spmdjob.access.hosts import at_work
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.errors import Invalid

_RANGE = re.compile(r"(\d{1,9})(?:\.\.(\d{1,9}))?")


def choose_hosts(
    job: SPMDJob, hosts: list[str] | None, slices: list[str] | None, *, spares: bool = True
) -> list[HostId]:
    """Those that both flags allow. A flag that is not given allows all. Without `spares`, a slice
    that the job is running without counts only if it, or a host of it, is named."""
    shape = job.spec.shape
    by_name = {host.name(job.name): host for host in shape.host_ids()}
    named = {by_name[word] for word in _words(hosts) if word in by_name}
    others = [word for word in _words(hosts) if word not in by_name]
    example = f"a name, such as {shape.last_host.name(job.name)}, or "
    indices = _indices(others, shape.hosts_per_slice, "--host", example)
    in_slices = _indices(_words(slices), shape.slices, "--slice", "")
    unasked = range(shape.slices) if spares else at_work(job)
    chosen = [
        host
        for host in by_name.values()
        if (not hosts or host in named or host.host in indices)
        and (host.slice in in_slices if slices else host.slice in unasked or host in named)
    ]
    if not chosen:
        raise Invalid("no host is in both --host and --slice; drop one of them")
    return chosen


def _words(values: list[str] | None) -> list[str]:
    return [word.strip() for value in values or () for word in value.split(",")]


def _indices(words: list[str], count: int, flag: str, example: str) -> set[int]:
    indices: set[int] = set()
    for word in words:
        found = _RANGE.fullmatch(word)
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (1, 0)
        if not first <= last < count:
            raise Invalid(
                f"{flag} {word} is not in this job; give {example}an index or a range within "
                f"0..{count - 1}"
            )
        indices.update(range(first, last + 1))
    return indices
