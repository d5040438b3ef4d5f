"""`spmdjob suspend`, `resume` and `delete`."""

import contextlib
from typing import TYPE_CHECKING

from spmdjob.api.job import SPMDJob
from spmdjob.cli import console
from spmdjob.cli.flags import Where
from spmdjob.cli.verbs.connecting import connect, is_over_ssh
from spmdjob.cli.views.words import hardware_words, line
from spmdjob.errors import NotFound

if TYPE_CHECKING:
    from spmdjob.cli.verbs.connecting import Client


def suspend_job(where: Where, name: str, *, wait: bool, as_json: bool) -> None:
    with connect(where, name) as client:
        job = client.get(name)
        if wait and not job.has_ended:
            console.remark("the hosts have their grace period to save")
        job = client.suspend(job, wait=wait)
    if job.has_ended:
        _tell(job, "has ended, and holds no slice", as_json)
    else:
        _tell(job, "is suspended" if wait else "is being suspended", as_json)


def resume_job(where: Where, name: str, slices: int | None, *, as_json: bool) -> None:
    with connect(where, name) as client:
        job = client.resume(name, slices=slices)
    _tell(job, f"goes on, with {hardware_words(job.spec.accelerator, job.spec.shape)}", as_json)


def delete_jobs(where: Where, names: list[str], *, wait: bool, ignore_not_found: bool) -> None:
    with contextlib.ExitStack() as stack:
        # All are looked up first, so that a misspelt name deletes none.
        found, clients = [], dict[str | None, "Client"]()
        for name in dict.fromkeys(names):
            # A cluster's jobs share a client.
            key = name if is_over_ssh(where, name) else None
            try:
                if key not in clients:
                    clients[key] = connect(where, name)
                    stack.push(clients[key])
                found.append((clients[key], clients[key].get(name)))
            except NotFound:
                if not ignore_not_found:
                    raise
        for client, job in found:
            client.delete(job, wait=False)
            console.show(line(f"{job.name} is deleted"))
        for client, job in found if wait else ():
            client.await_no_pods(job)


def _tell(job: SPMDJob, words: str, as_json: bool) -> None:
    if as_json:
        console.show_json(job.to_json())
    else:
        console.show(line(f"{job.name} {words}"))
