"""What the verbs that find a job by its name share: the client, and printing hosts' lines."""

import functools
import signal
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.text import Text

from spmdjob.access.folding import LogLine
from spmdjob.access.hosts import foremost
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.cli import console
from spmdjob.cli.flags import Where
from spmdjob.cli.views.bars import Bars, drawn
from spmdjob.cli.views.words import host_colour, host_list
from spmdjob.errors import NoCluster, NotFound
from spmdjob.ssh.naming.site import Site, recall, remembered

# Each takes a good part of a second to load, and a command needs only one.
if TYPE_CHECKING:
    from spmdjob.client.inspecting import Inspector
    from spmdjob.ssh.client import SshClient
    from spmdjob.ssh.reaching.dialling import Dialling

    Client = Inspector | SshClient

# How much longer than one host's name a list of hosts may be.
_PREFIX_SLACK = 16


def is_over_ssh(where: Where, name: str | None) -> bool:
    """With no flags, a name that was last run over ssh from this computer means that job."""
    return where.over_ssh or bool(name and not where.names_a_cluster and recall(name))


def connect(where: Where, name: str | None) -> "Client":
    if not is_over_ssh(where, name):
        try:
            return connect_to_cluster(where)
        except NoCluster:
            if name is None or where.names_a_cluster or (known := remembered()) is None:
                raise
            raise NotFound(
                f"there is no kubeconfig, and no job {name} among those run over ssh from here "
                f"({', '.join(known) or 'none is left'}); name its machines with --ssh"
            ) from None
    if where.over_ssh or not (site := recall(name or "")):
        site = Site.named(where.ssh or [], where.tpu_vms or [])
    from spmdjob.ssh.reaching.dialling import Dialling

    return connect_over_ssh(Dialling(site.with_python(where.python)))


def connect_to_cluster(where: Where) -> "Inspector":
    from spmdjob.client.inspecting import Inspector

    return Inspector(
        namespace=where.namespace,
        context=where.context,
        kubeconfig=where.kubeconfig,
        remark=console.remark,
    )


def connect_over_ssh(dialling: "Dialling") -> "SshClient":
    from spmdjob.ssh.client import SshClient

    # So that a command whose terminal is closed can still hand the job over.
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda number, _: sys.exit(128 + number))
    return SshClient(dialling, console.remark)


def first_hosts(job: SPMDJob, hosts: Sequence[HostId], most: int) -> Sequence[HostId]:
    if len(hosts) > most:
        console.remark(
            f"showing the first {most} of {len(hosts):,} hosts; for others: "
            f"spmdjob logs {job.name} with --host, --slice, --culprit or --max-hosts"
        )
    return foremost(job, hosts, most)


class LinePrinter:
    """The lines themselves pass as they are, colours and all, as through `kubectl logs`.

    Progress bars move in place on a terminal. On leaving the block, each is printed as it stands.
    """

    def __init__(self, job: SPMDJob, hosts: Sequence[HostId], to: Console) -> None:
        self._job, self._to = job, to
        self._longest = len(job.spec.shape.last_host.name(job.name)) + _PREFIX_SLACK
        self._width = len(host_list(job.name, hosts, self._longest))
        self._prefix = functools.lru_cache(1024)(self._make_prefix)
        self._bars = Bars(in_place=console.redraws(to))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # In a pipe, what cut the block short may be a reader that has stopped reading.
        if (left := self._bars.moving()) and (kind is None or console.redraws(self._to)):
            with console.even_if_unread():
                console.write("".join(map(self._row, left)), self._to, footer="")

    def print(self, lines: Iterable[LogLine]) -> None:
        finished = "".join(map(self._row, self._bars.sift(lines)))
        console.write(finished, self._to, footer=self._footer())

    def _row(self, line: LogLine) -> str:
        return f"{self._prefix(line.hosts)}{drawn(line.text)}\n"

    def _footer(self) -> str | None:
        if not console.redraws(self._to):
            return None
        bars, room = self._bars.moving(), max(self._to.height // 2, 2)
        rows = [Text.from_ansi(self._row(bar).rstrip().expandtabs()) for bar in bars[:room]]
        if len(bars) > room:
            rows[-1] = Text(f"and {len(bars) - room + 1} more bars", "dim")
        for row in rows:
            row.truncate(self._to.width - 1)
        return "".join(f"{console.styled(row, self._to)}\n" for row in rows)

    def _make_prefix(self, hosts: tuple[HostId, ...]) -> str:
        names = host_list(self._job.name, hosts, self._longest).ljust(self._width)
        style = host_colour(self._job.spec.shape, hosts[0]) if len(hosts) == 1 else "dim"
        return console.styled(Text.assemble((f"{names} |", style), " "), self._to)
