"""The verbs for before a job runs."""

from pathlib import Path
from typing import Annotated

import typer

from spmdjob.cli import flags
from spmdjob.cli.flags import Where
from spmdjob.errors import Invalid


def doctor(
    file: Annotated[
        str | None,
        typer.Argument(metavar="[FILE]", help="A manifest to check the nodes and quota against."),
    ] = None,
    settings: flags.Set = None,
    probe: Annotated[
        bool, typer.Option(help="Run a test job of one small pod, and then delete it.")
    ] = True,
    timeout: Annotated[
        float,
        typer.Option(
            parser=flags.seconds, metavar="DURATION", help="How long the test job may take."
        ),
    ] = "2m",  # type: ignore[assignment]
    json: flags.AsJson = False,
    namespace: flags.Namespace = None,
    context: flags.Context = None,
    kubeconfig: flags.Kubeconfig = None,
) -> None:
    """Check a cluster before a first job, and name the fix for each gap.

    Exits 3 if it finds a gap. A check that your rights do not allow is named, and is no gap.
    """
    from spmdjob.cli.verbs.doctor import examine
    from spmdjob.cli.verbs.render import load_for_show

    if settings and file is None:
        raise Invalid("--set changes a manifest; name one, as in: spmdjob doctor job.yaml")
    job = None if file is None else load_for_show(file, flags.overrides(settings))
    where = Where(namespace, context, kubeconfig)
    raise typer.Exit(examine(where, job, timeout if probe else None, json))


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
    microbatches: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Show a pipeline's timetable with this many."),
    ] = None,
    rounds: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The rounds of a pipeline's circular schedule."),
    ] = None,
    stage_axis: Annotated[
        str | None,
        typer.Option(metavar="AXIS", help="The axis of a pipeline's stages, if it is not `stage`."),
    ] = None,
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also save the drawing as SVG.")
    ] = None,
    settings: flags.Set = None,
    json: flags.AsJson = False,
) -> None:
    """Show a job's hardware, node pools, mesh, pipeline and rows. It needs no cluster."""
    from spmdjob.cli.verbs.plan import show_plan
    from spmdjob.cli.verbs.render import load_for_show
    from spmdjob.planning.staging import Asked

    job = load_for_show(file, flags.overrides(settings))
    axes = tuple(name.strip() for name in batch_axes.split(",")) if batch_axes else None
    asked = Asked(stage_axis, microbatches, rounds)
    show_plan(job, batch_size=batch_size, batch_axes=axes, svg=svg, as_json=json, pipeline=asked)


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
