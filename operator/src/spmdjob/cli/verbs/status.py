"""`spmdjob status`."""

import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live

from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.cli import console
from spmdjob.cli.flags import Where
from spmdjob.cli.verbs.connecting import connect
from spmdjob.cli.views.status import status_page
from spmdjob.decide.world import Instance

if TYPE_CHECKING:
    from spmdjob.cli.verbs.connecting import Client

_Look = tuple[SPMDJob, Mapping[HostId, Instance] | None]

_LOOK_SECONDS = 1
# A large job's pods take long to list. The pause is this many times that, to spare the server.
_REST_FACTOR = 10


def show_status(where: Where, name: str, *, watch: bool, as_json: bool) -> None:
    with connect(where, name) as client:
        job = client.get(name)
        if as_json:
            for latest in client.watch(job) if watch else [job]:
                console.show_json(latest.to_json(), one_line=watch)
        elif not watch:
            console.show(status_page(job, client.pods(job), time.time(), console.width()))
        elif console.out.is_terminal:
            _keep_on_screen(_looks(client, job))
        else:
            _print_each_change(_looks(client, job))


def _keep_on_screen(looks: Iterator[_Look]) -> None:
    # A console that wraps lines itself, or `Live` would cut them.
    with Live(console=Console(highlight=False), auto_refresh=False) as live:
        for job, pods in looks:
            brief = not job.has_ended
            live.update(
                status_page(job, pods, time.time(), console.width(), brief=brief), refresh=True
            )


def _print_each_change(looks: Iterator[_Look]) -> None:
    shown = None
    for job, pods in looks:
        if (job, pods) != shown:
            console.show(status_page(job, pods, time.time(), None) + "\n")
            shown = job, pods


def _looks(client: "Client", job: SPMDJob) -> Iterator[_Look]:
    while True:
        began = time.monotonic()
        pods = client.pods(job)
        took = time.monotonic() - began
        yield job, pods
        if job.has_ended:
            return
        time.sleep(min(max(_LOOK_SECONDS, _REST_FACTOR * took), 30))
        job = client.get(job)
