"""Begins to log in to a job's machines. It loads little, so that this overlaps with the rest."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from spmdjob.errors import SPMDJobError

if TYPE_CHECKING:
    from spmdjob.ssh.reaching.dialling import Dialling


@contextlib.contextmanager
def dial_early(
    ssh: list[str] | None, tpu_vms: list[str] | None, python: str | None, *, wanted: bool
) -> Iterator[Callable[[], "Dialling"]]:
    """What is wrong with the machines' names is raised only when they are asked for."""
    dialling, problem = None, SPMDJobError("no machines are named")
    if wanted and (ssh or tpu_vms):
        from spmdjob.ssh.naming.site import Site
        from spmdjob.ssh.reaching.dialling import Dialling

        try:
            dialling = Dialling(Site.named(ssh or [], tpu_vms or []).with_python(python))
        except SPMDJobError as error:
            problem = error

    def dialled() -> "Dialling":
        if dialling is None:
            raise problem
        return dialling

    try:
        yield dialled
    finally:
        if dialling is not None:
            dialling.close()
