"""The command's entry point: its verbs, and what becomes of an error."""

import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from spmdjob.cli import exits, flags
from spmdjob.cli.signatures import looking, managing, preparing, running
from spmdjob.errors import SPMDJobError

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


_VERBS: dict[str, Callable[..., None]] = {
    "run": running.run,
    "wait": running.wait,
    "status": looking.status,
    "list": looking.list_jobs,
    "logs": looking.logs,
    "exec": looking.execute,
    "stacks": looking.stacks,
    "suspend": managing.suspend,
    "resume": managing.resume,
    "delete": managing.delete,
    "doctor": preparing.doctor,
    "plan": preparing.plan,
    "render": preparing.render,
}
for _name, _verb in _VERBS.items():
    app.command(_name)(_verb)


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
