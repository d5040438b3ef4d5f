"""The command line's verbs and flags. Heavy imports wait, so that --help answers at once."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from spmdjob.api.limits import MAX_HOSTS_FOLLOWED
from spmdjob.cli import exits, flags
from spmdjob.cli.flags import Where
from spmdjob.errors import Invalid, SPMDJobError

app = typer.Typer(
    help="Run one JAX or PyTorch/XLA program on many hosts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"spmdjob {version('spmdjob')}")
        raise typer.Exit


@app.callback()
def _before_any_verb(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


@app.command()
def run(
    file: flags.File,
    code: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Send this folder, less what git ignores, to be each host's working directory. "
            "Up to 8 MiB compressed.",
        ),
    ] = None,
    settings: flags.Set = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Submit, print the job's name and return.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="First delete a job of the same name.")
    ] = False,
    timeout: flags.Timeout = None,
    logs: flags.ShowLogs = True,
    summary: flags.Summary = None,
    json: flags.AsJson = False,
    local: Annotated[
        bool,
        typer.Option("--local", help="Run here as CPU processes, and ignore the image."),
    ] = False,
    hosts: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="With --local: hosts per slice."),
    ] = None,
    slices: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="With --local: slices.")
    ] = None,
    one_process: Annotated[
        bool,
        typer.Option(
            "--one-process",
            help="With --local: all devices in one process, which PyTorch/XLA needs.",
        ),
    ] = False,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
) -> None:
    """Run a job, show its output, and wait for it.

    Ctrl-C, SIGTERM and --timeout suspend the job, which gives it time to save and frees its slice.

    Exits 0 if it succeeded, 1 if it failed, 2 for bad input, 3 for the cluster's fault, 4 if it
    never started, 124 if it timed out, and 130 if interrupted.
    """
    from spmdjob.cli.verbs.reporting import Report

    report = Report(as_json=json, summary=summary)
    with report.errors():
        overrides = flags.overrides(settings)
        if local and detach:
            raise Invalid("a local job ends with this command; drop --detach, or --local")
        if detach and timeout:
            raise Invalid("--detach does not wait; for a limit: --set activeDeadlineSeconds=N")
        if not local and (hosts or slices or one_process):
            raise Invalid(
                "--hosts, --slices and --one-process need --local; on a cluster: --set slices=N"
            )
        if local:
            from spmdjob.cli.verbs.run_local import Resize, run_local

            resize = Resize(hosts, slices, one_process)
            status = run_local(file, overrides, code, resize, timeout, report, logs=logs)
        else:
            from spmdjob.cli.verbs.run import Submission, run_on_cluster

            submission = Submission(file, overrides, code, replace)
            where = Where(namespace, context, kubeconfig)
            status = run_on_cluster(where, submission, timeout, report, detach=detach, logs=logs)
    raise typer.Exit(status)


@app.command()
def wait(
    name: flags.Name,
    timeout: flags.Timeout = None,
    logs: flags.ShowLogs = True,
    tail: Annotated[
        int, typer.Option(min=0, metavar="N", help="How many of each host's past lines to show.")
    ] = 100,
    summary: flags.Summary = None,
    json: flags.AsJson = False,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
) -> None:
    """Attach to a job, and exit as `run` does when it ends.

    Ctrl-C and --timeout leave the job running.
    """
    from spmdjob.cli.verbs.reporting import Report
    from spmdjob.cli.verbs.wait import wait_for

    report = Report(as_json=json, summary=summary)
    with report.errors():
        where = Where(namespace, context, kubeconfig)
        status = wait_for(where, name, timeout, report, logs=logs, tail=tail)
    raise typer.Exit(status)


@app.command()
def status(
    name: flags.Name,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep it current until the job ends.")
    ] = False,
    json: flags.AsJson = False,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
) -> None:
    """Explain a job: its wait or pace, its failures and its hosts."""
    from spmdjob.cli.verbs.status import show_status

    show_status(Where(namespace, context, kubeconfig), name, watch=watch, as_json=json)


@app.command("list")
def list_jobs(
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="Of the whole cluster.")
    ] = False,
    json: flags.AsJson = False,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
) -> None:
    """List jobs, oldest first."""
    from spmdjob.cli.verbs.list import show_jobs

    show_jobs(Where(namespace, context, kubeconfig), all_namespaces=all_namespaces, as_json=json)


@app.command()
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
) -> None:
    """Show the hosts' output, merged."""
    from spmdjob.cli.verbs.logs import Choice, show_logs

    choice = Choice(hosts, slices, culprit, attempt, tail, max_hosts)
    where = Where(namespace, context, kubeconfig)
    show_logs(where, name, choice, follow=follow, fold=fold, as_json=json)


@app.command("exec")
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
) -> None:
    """Run a command on all hosts or some, and group equal output.

    Exits 1 if it failed on any host, else 124 if any timed out, else 3 if any could not be reached.
    """
    from spmdjob.cli.verbs.exec import run_command

    where = Where(namespace, context, kubeconfig)
    raise typer.Exit(run_command(where, name, command, hosts, slices, parallel, timeout, json))


@app.command()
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
) -> None:
    """Show the hosts' Python stacks, grouped, the odd host first."""
    from spmdjob.cli.verbs.stacks import show_stacks

    where = Where(namespace, context, kubeconfig)
    show_stacks(where, name, hosts, slices, parallel, all_threads=all_threads, as_json=json)


@app.command()
def suspend(
    name: flags.Name,
    wait: Annotated[bool, typer.Option(help="Return only when the pods have gone.")] = True,
    json: flags.AsJson = False,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
) -> None:
    """Give a job's hosts time to save, then free its slices."""
    from spmdjob.cli.verbs.manage import suspend_job

    suspend_job(Where(namespace, context, kubeconfig), name, wait=wait, as_json=json)


@app.command()
def resume(
    name: flags.Name,
    slices: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Go on with this many slices.")
    ] = None,
    json: flags.AsJson = False,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
) -> None:
    """Start a suspended job again."""
    from spmdjob.cli.verbs.manage import resume_job

    resume_job(Where(namespace, context, kubeconfig), name, slices, as_json=json)


@app.command()
def delete(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The jobs' names.")],
    wait: Annotated[bool, typer.Option(help="Return only when the pods have gone.")] = True,
    ignore_not_found: Annotated[
        bool, typer.Option("--ignore-not-found", help="A job that is not there is no error.")
    ] = False,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
) -> None:
    """Delete jobs, with their pods, logs and code."""
    from spmdjob.cli.verbs.manage import delete_jobs

    where = Where(namespace, context, kubeconfig)
    delete_jobs(where, names, wait=wait, ignore_not_found=ignore_not_found)


@app.command()
def plan(
    file: flags.File,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Show which rows of this global batch each host reads."
        ),
    ] = None,
    batch_axes: Annotated[
        str | None,
        typer.Option(metavar="AXES", help="The axes that split the batch, such as data,fsdp."),
    ] = None,
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also save the drawing as SVG.")
    ] = None,
    settings: flags.Set = None,
    json: flags.AsJson = False,
) -> None:
    """Show a job's hardware, node pools, mesh layout and rows. It needs no cluster."""
    from spmdjob.cli.verbs.plan import show_plan
    from spmdjob.cli.verbs.render import load_for_show

    job = load_for_show(file, flags.overrides(settings))
    axes = tuple(name.strip() for name in batch_axes.split(",")) if batch_axes else None
    show_plan(job, batch_size=batch_size, batch_axes=axes, svg=svg, as_json=json)


@app.command()
def render(
    file: flags.File,
    settings: flags.Set = None,
    operator_image: Annotated[
        str,
        typer.Option(metavar="IMAGE", help="The image from which each pod copies the supervisor."),
    ] = "localhost/spmdjob-operator:dev",
) -> None:
    """Print the objects that the operator would create. It needs no cluster.

    Secrets and the job's UID are stand-ins.
    """
    from spmdjob.cli.verbs.render import load_for_show, render_objects

    render_objects(load_for_show(file, flags.overrides(settings)), operator_image)


def main() -> None:
    as_plugin = Path(sys.argv[0]).stem == "kubectl-spmdjob"
    try:
        app(flags.verb_first(sys.argv[1:]), "kubectl spmdjob" if as_plugin else "spmdjob")
    except exits.Unwritable:
        sys.exit(exits.OUTPUT_LOST)
    except SPMDJobError as error:
        from spmdjob.cli.views.words import printable

        print(f"spmdjob: {printable(str(error))}", file=sys.stderr)
        sys.exit(exits.for_error(error))
