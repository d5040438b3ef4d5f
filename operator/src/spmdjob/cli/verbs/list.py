"""`spmdjob list`."""

import time
from collections.abc import Iterator

from spmdjob.api.job import SPMDJob
from spmdjob.cli import console
from spmdjob.cli.flags import Where
from spmdjob.cli.verbs.connecting import connect
from spmdjob.cli.views.overview import overview
from spmdjob.errors import NoCluster, SPMDJobError
from spmdjob.ssh.naming.site import remembered


def show_jobs(where: Where, *, all_namespaces: bool, as_json: bool) -> None:
    known = None if where.over_ssh or where.names_a_cluster else remembered()
    try:
        with connect(where, None) as client:
            jobs, place = client.jobs(all_namespaces=all_namespaces), client.place
        place = "in any namespace" if all_namespaces and not where.over_ssh else place
        if known:
            console.remark(f"`spmdjob status NAME` shows those run over ssh: {', '.join(known)}")
    except NoCluster:
        if known is None:
            raise
        jobs, place = list(_each_of(known, where)), "that were run over ssh from here"
    jobs.sort(key=lambda job: job.metadata.creation_timestamp or 0)
    if as_json:
        console.show_json(
            {"apiVersion": "v1", "kind": "List", "items": [j.to_json() for j in jobs]}
        )
    elif jobs:
        console.show(overview(jobs, time.time(), console.width(), namespaces=all_namespaces))
    else:
        console.remark(f"there are no jobs {place}")


def _each_of(names: list[str], where: Where) -> Iterator[SPMDJob]:
    for name in names:
        try:
            with connect(where, name) as client:
                yield client.get(name)
        except SPMDJobError as error:
            console.remark(f"{name} is left out: {error}")
