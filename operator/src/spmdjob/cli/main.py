"""The command line's verbs and flags. Heavy imports wait, so that --help answers at once."""

import sys
from typing import Annotated

import typer

from spmdjob.cli import exits

app = typer.Typer(
    help="Run one JAX or PyTorch/XLA program on many hosts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

File = Annotated[
    str, typer.Argument(metavar="FILE", help="An SPMDJob manifest, or - for standard input.")
]


@app.command()
def run(
    file: File,
    local: Annotated[
        bool,
        typer.Option("--local", help="Run as CPU processes in this folder. The image is ignored."),
    ] = False,
    hosts: Annotated[
        int | None, typer.Option(min=1, help="Hosts per slice, in place of the manifest's.")
    ] = None,
    slices: Annotated[
        int | None, typer.Option(min=1, help="Slices, in place of the manifest's.")
    ] = None,
    one_process: Annotated[
        bool,
        typer.Option(
            "--one-process", help="Fold all devices into one process, which PyTorch/XLA needs."
        ),
    ] = False,
    json: Annotated[
        bool,
        typer.Option("--json", help="Print only the final SPMDJob on standard output, as JSON."),
    ] = False,
) -> None:
    """Run a job, show its output, and wait for it.

    Exits 0 if it succeeded, 1 if it failed, 2 if the manifest is invalid, and 130 if interrupted.
    """
    from spmdjob.cli.run import run_local

    if not local:
        raise exits.Invalid(
            f"add --local to run the job on this machine; for a cluster: kubectl apply -f {file}"
        )
    raise typer.Exit(
        run_local(file, hosts=hosts, slices=slices, one_process=one_process, as_json=json)
    )


@app.command()
def render(
    file: File,
    operator_image: Annotated[
        str, typer.Option(help="The image from which each pod copies the supervisor.")
    ] = "localhost/spmdjob-operator:dev",
) -> None:
    """Print the objects that the operator would create. Secrets and the job's UID are stand-ins."""
    from spmdjob.cli.render import render_objects

    render_objects(file, operator_image)


def main() -> None:
    try:
        app()
    except exits.Invalid as error:
        print(f"spmdjob: {error}", file=sys.stderr)
        sys.exit(exits.INVALID)
