"""The verbs that follow a job to its verdict."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from spmdjob.cli import flags
from spmdjob.cli.flags import Where
from spmdjob.errors import Invalid

_USUAL_PORTS = "8600-8607"


def run(
    file: flags.File,
    code: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Send this folder, less what git ignores, to be each host's working directory. "
            "Up to 64 MiB, and on a cluster 8 MiB compressed.",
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
            help="With --local: all devices in one process, which needs less memory.",
        ),
    ] = False,
    outages: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="With --local: take slice N away for as long as a file named N is in this folder.",
        ),
    ] = None,
    ports: Annotated[
        str | None,
        typer.Option(
            metavar="PORTS",
            help=f"Over ssh: the TCP ports at which hosts meet. Default: {_USUAL_PORTS}.",
        ),
    ] = None,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
    ssh: flags.Ssh = None,
    tpu_vms: flags.TpuVms = None,
    python: flags.Python = None,
) -> None:
    """Run a job, show its output, and wait for it.

    Ctrl-C, SIGTERM and --timeout suspend the job, which gives it time to save and frees its slice.

    Exits 0 if it succeeded, 1 if it failed, 2 for bad input, 3 if the cluster or a machine is to
    blame, 4 if it never started, 124 if it timed out, and 130 if interrupted.
    """
    from spmdjob.cli.reaching import dial_early

    with contextlib.ExitStack() as stack:
        dialled = stack.enter_context(dial_early(ssh, tpu_vms, python, wanted=not local))
        from spmdjob.cli.verbs.reporting import Report

        report = Report(as_json=json, summary=summary)
        stack.enter_context(report.errors())
        where = Where(namespace, context, kubeconfig, ssh, tpu_vms, python)
        overrides = flags.overrides(settings)
        if local and where.over_ssh:
            raise Invalid("--local runs on this machine; drop it, or --ssh and --tpu-vm")
        if (ports or python) and not where.over_ssh:
            raise Invalid("--ports and --python need --ssh or --tpu-vm")
        if local and detach:
            raise Invalid("a local job ends with this command; drop --detach, or --local")
        if detach and timeout:
            raise Invalid("--detach does not wait; for a limit: --set activeDeadlineSeconds=N")
        if not local and (hosts or slices or one_process):
            raise Invalid(
                "--hosts, --slices and --one-process need --local; without it, use "
                "--set hosts=N or --set slices=N"
            )
        if outages and not local:
            raise Invalid("--outages rehearses the loss of slices on this machine; add --local")
        if local:
            from spmdjob.cli.verbs.run_local import Resize, run_local

            resize = Resize(hosts, slices, one_process)
            status = run_local(
                file, overrides, code, resize, timeout, report, logs=logs, outages=outages
            )
        elif where.over_ssh:
            from spmdjob.cli.verbs.run_over_ssh import run_over_ssh

            submission = flags.Submission(file, overrides, code, replace)
            status = run_over_ssh(
                dialled(),
                submission,
                ports or _USUAL_PORTS,
                timeout,
                report,
                detach=detach,
                logs=logs,
            )
        else:
            from spmdjob.cli.verbs.run import run_on_cluster

            submission = flags.Submission(file, overrides, code, replace)
            status = run_on_cluster(where, submission, timeout, report, detach=detach, logs=logs)
    raise typer.Exit(status)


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
    ssh: flags.Ssh = None,
    tpu_vms: flags.TpuVms = None,
    python: flags.Python = None,
) -> None:
    """Attach to a job, and exit as `run` does when it ends.

    Ctrl-C and --timeout leave the job running.
    """
    from spmdjob.cli.verbs.reporting import Report
    from spmdjob.cli.verbs.wait import wait_for

    report = Report(as_json=json, summary=summary)
    with report.errors():
        where = Where(namespace, context, kubeconfig, ssh, tpu_vms, python)
        status = wait_for(where, name, timeout, report, logs=logs, tail=tail)
    raise typer.Exit(status)
