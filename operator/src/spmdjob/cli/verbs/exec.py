"""`spmdjob exec`."""

from spmdjob.cli import console
from spmdjob.cli.choosing import choose_hosts
from spmdjob.cli.flags import Where
from spmdjob.cli.verbs.connecting import connect
from spmdjob.cli.views import groups


def run_command(
    where: Where,
    name: str,
    command: list[str],
    hosts: list[str] | None,
    slices: list[str] | None,
    parallel: int,
    timeout: float | None,
    as_json: bool,
) -> int:
    with connect(where, name) as client:
        job = client.get(name)
        chosen = choose_hosts(job, hosts, slices, spares=False)
        results = client.exec(job, command, hosts=chosen, parallel=parallel, timeout=timeout)
    grouped = groups.group_results(results)
    with console.even_if_unread():
        if as_json:
            console.show_json(groups.results_json(job.name, grouped))
        else:
            console.show(groups.results_text(job.name, grouped))
    return groups.results_exit_code(grouped)
