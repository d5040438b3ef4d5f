"""`spmdjob stacks`."""

from spmdjob.cli import console
from spmdjob.cli.choosing import choose_hosts
from spmdjob.cli.flags import Where
from spmdjob.cli.verbs.connecting import connect
from spmdjob.cli.views.groups import stacks_json, stacks_text


def show_stacks(
    where: Where,
    name: str,
    hosts: list[str] | None,
    slices: list[str] | None,
    parallel: int,
    *,
    all_threads: bool,
    as_json: bool,
) -> None:
    with connect(where, name) as client:
        job = client.get(name)
        groups = client.stacks(job, choose_hosts(job, hosts, slices, spares=False), parallel)
    if as_json:
        console.show_json(stacks_json(job.name, groups))
    else:
        console.show(stacks_text(job.name, groups, all_threads=all_threads))
