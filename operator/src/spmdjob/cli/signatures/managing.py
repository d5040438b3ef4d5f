"""The verbs that change a job."""

from typing import Annotated

import typer

from spmdjob.cli import flags
from spmdjob.cli.flags import Where


def suspend(
    name: flags.Name,
    wait: Annotated[bool, typer.Option(help="Return only when the pods have gone.")] = True,
    json: flags.AsJson = False,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
    ssh: flags.Ssh = None,
    tpu_vms: flags.TpuVms = None,
    python: flags.Python = None,
) -> None:
    """Give a job's hosts time to save, then free its slices."""
    from spmdjob.cli.verbs.manage import suspend_job

    suspend_job(
        Where(namespace, context, kubeconfig, ssh, tpu_vms, python), name, wait=wait, as_json=json
    )


def resume(
    name: flags.Name,
    slices: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Go on with this many slices.")
    ] = None,
    json: flags.AsJson = False,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
    ssh: flags.Ssh = None,
    tpu_vms: flags.TpuVms = None,
    python: flags.Python = None,
) -> None:
    """Start a suspended job again."""
    from spmdjob.cli.verbs.manage import resume_job

    resume_job(
        Where(namespace, context, kubeconfig, ssh, tpu_vms, python), name, slices, as_json=json
    )


def delete(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The jobs' names.")],
    wait: Annotated[bool, typer.Option(help="Return only when the pods have gone.")] = True,
    ignore_not_found: Annotated[
        bool, typer.Option("--ignore-not-found", help="A job that is not there is no error.")
    ] = False,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
    ssh: flags.Ssh = None,
    tpu_vms: flags.TpuVms = None,
    python: flags.Python = None,
) -> None:
    """Delete jobs, with their pods, logs and code."""
    from spmdjob.cli.verbs.manage import delete_jobs

    where = Where(namespace, context, kubeconfig, ssh, tpu_vms, python)
    delete_jobs(where, names, wait=wait, ignore_not_found=ignore_not_found)
