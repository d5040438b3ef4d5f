"""The verbs that look at a job."""

from typing import Annotated

import typer

from spmdjob.api.limits import MAX_HOSTS_FOLLOWED
from spmdjob.cli import flags
from spmdjob.cli.flags import Where


def status(
    name: flags.Name,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep it current until the job ends.")
    ] = False,
    json: flags.AsJson = False,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
    ssh: flags.Ssh = None,
    tpu_vms: flags.TpuVms = None,
    python: flags.Python = None,
) -> None:
    """Explain a job: its wait or pace, its failures and its hosts."""
    from spmdjob.cli.verbs.status import show_status

    show_status(
        Where(namespace, context, kubeconfig, ssh, tpu_vms, python), name, watch=watch, as_json=json
    )


def list_jobs(
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="Of the whole cluster.")
    ] = False,
    json: flags.AsJson = False,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
    ssh: flags.Ssh = None,
    tpu_vms: flags.TpuVms = None,
    python: flags.Python = None,
) -> None:
    """List jobs, oldest first."""
    from spmdjob.cli.verbs.list import show_jobs

    show_jobs(
        Where(namespace, context, kubeconfig, ssh, tpu_vms, python),
        all_namespaces=all_namespaces,
        as_json=json,
    )


def logs(
    name: flags.Name,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on, across restarts, until the job ends.")
    ] = False,
    attempt: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Only this attempt, from 0.")
    ] = None,
    culprit: Annotated[
        bool,
        typer.Option(
            "--culprit", help="Only the host and attempt of the last failure, or --attempt's."
        ),
    ] = False,
    tail: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Only each host's last lines.")
    ] = None,
    fold: Annotated[
        bool, typer.Option("--fold/--no-fold", help="Show once a line that several hosts print.")
    ] = True,
    max_hosts: Annotated[
        int, typer.Option(min=1, metavar="N", help="Read only the first so many hosts.")
    ] = MAX_HOSTS_FOLLOWED,
    json: flags.AsJson = False,
    hosts: flags.Hosts = None,
    slices: flags.Slices = None,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
    ssh: flags.Ssh = None,
    tpu_vms: flags.TpuVms = None,
    python: flags.Python = None,
) -> None:
    """Show the hosts' output, merged."""
    from spmdjob.cli.verbs.logs import Choice, show_logs

    choice = Choice(hosts, slices, culprit, attempt, tail, max_hosts)
    where = Where(namespace, context, kubeconfig, ssh, tpu_vms, python)
    show_logs(where, name, choice, follow=follow, fold=fold, as_json=json)


def execute(
    name: flags.Name,
    command: Annotated[
        list[str],
        typer.Argument(metavar="-- COMMAND...", help="There is no shell; for one, use sh -c."),
    ],
    parallel: flags.Parallel = 16,
    timeout: Annotated[
        float | None,
        typer.Option(parser=flags.seconds, metavar="DURATION", help="How long to wait for a host."),
    ] = None,
    json: flags.AsJson = False,
    hosts: flags.Hosts = None,
    slices: flags.Slices = None,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
    ssh: flags.Ssh = None,
    tpu_vms: flags.TpuVms = None,
    python: flags.Python = None,
) -> None:
    """Run a command on all hosts or some, and group equal output.

    Exits 1 if it failed on any host, else 124 if any timed out, else 3 if any could not be reached.
    """
    from spmdjob.cli.verbs.exec import run_command

    where = Where(namespace, context, kubeconfig, ssh, tpu_vms, python)
    raise typer.Exit(run_command(where, name, command, hosts, slices, parallel, timeout, json))


def stacks(
    name: flags.Name,
    all_threads: Annotated[
        bool, typer.Option("--all-threads", help="Not only the main threads.")
    ] = False,
    parallel: flags.Parallel = 16,
    json: flags.AsJson = False,
    hosts: flags.Hosts = None,
    slices: flags.Slices = None,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
    ssh: flags.Ssh = None,
    tpu_vms: flags.TpuVms = None,
    python: flags.Python = None,
) -> None:
    """Show the hosts' Python stacks, grouped, the odd host first."""
    from spmdjob.cli.verbs.stacks import show_stacks

    where = Where(namespace, context, kubeconfig, ssh, tpu_vms, python)
    show_stacks(where, name, hosts, slices, parallel, all_threads=all_threads, as_json=json)
