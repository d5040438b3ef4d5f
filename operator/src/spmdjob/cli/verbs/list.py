"""`spmdjob list`."""

import time

from spmdjob.cli import console
from spmdjob.cli.flags import Where
from spmdjob.cli.verbs.connecting import connect
from spmdjob.cli.views.overview import overview
from spmdjob.ssh.naming.site import remembered


def show_jobs(where: Where, *, all_namespaces: bool, as_json: bool) -> None:
    if not (where.over_ssh or where.names_a_cluster) and (names := remembered()):
        console.remark(f"`spmdjob status NAME` shows the jobs run over ssh: {', '.join(names)}")
    with connect(where, None) as client:
        jobs = client.jobs(all_namespaces=all_namespaces)
    jobs.sort(key=lambda job: job.metadata.creation_timestamp or 0)
    if as_json:
        console.show_json(
            {"apiVersion": "v1", "kind": "List", "items": [j.to_json() for j in jobs]}
        )
    elif jobs:
        console.show(overview(jobs, time.time(), console.width(), namespaces=all_namespaces))
    else:
        place = "in any namespace" if all_namespaces and not where.over_ssh else client.place
        console.remark(f"there are no jobs {place}")
