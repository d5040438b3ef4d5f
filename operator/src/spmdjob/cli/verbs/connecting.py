"""What the verbs that use a cluster share: the client, and printing hosts' lines."""

import functools
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.cli import console
from spmdjob.cli.flags import Where
from spmdjob.cli.views.words import host_colour, host_list
from spmdjob.client import LogLine
from spmdjob.client.inspecting import Inspector

# How much longer than one host's name a list of hosts may be.
_PREFIX_SLACK = 16


def connect(where: Where) -> Inspector:
    return Inspector(
        namespace=where.namespace,
        context=where.context,
        kubeconfig=where.kubeconfig,
        remark=console.remark,
    )


def first_hosts(job: SPMDJob, hosts: Sequence[HostId], most: int) -> Sequence[HostId]:
    if len(hosts) > most:
        console.remark(
            f"showing the first {most} of {len(hosts):,} hosts; for others: "
            f"spmdjob logs {job.name} with --host, --slice, --culprit or --max-hosts"
        )
    return hosts[:most]


class LinePrinter:
    """The lines themselves pass as they are, colours and all, as through `kubectl logs`."""

    def __init__(self, job: SPMDJob, hosts: Sequence[HostId], to: Console) -> None:
        self._job, self._to = job, to
        self._longest = len(job.spec.shape.last_host.name(job.name)) + _PREFIX_SLACK
        self._width = len(host_list(job.name, hosts, self._longest))
        self._prefix = functools.lru_cache(1024)(self._make_prefix)

    def print(self, lines: Iterable[LogLine]) -> None:
        # Of a line that a progress bar has redrawn, what a terminal would have left.
        drawn = ((line.hosts, line.text.rstrip("\r").rpartition("\r")[2]) for line in lines)
        console.write("".join(f"{self._prefix(hosts)}{text}\n" for hosts, text in drawn), self._to)

    def _make_prefix(self, hosts: tuple[HostId, ...]) -> str:
        names = host_list(self._job.name, hosts, self._longest).ljust(self._width)
        style = host_colour(self._job.spec.shape, hosts[0]) if len(hosts) == 1 else "dim"
        return console.styled(Text.assemble((f"{names} |", style), " "), self._to)
