"""Deletes a job from its machines."""

import contextlib
from collections.abc import Callable

from spmdjob.errors import NotFound
from spmdjob.ssh.naming import site
from spmdjob.ssh.reaching.fleet import by_host, on_each
from spmdjob.ssh.running.steward import Steward


async def remove(steward: Steward, remark: Callable[[str], None]) -> str | None:
    """Its hosts get time to save. Returns which machines still have it, if any do."""
    job, fleet = steward.job, steward.copies.fleet
    with contextlib.suppress(NotFound):
        await steward.stop_for_good()
    unreached = fleet.troubles()
    left, errors = await on_each(
        (remote for remote in fleet.connected if remote.sight),
        lambda remote: remote.ask("remove", uid=job.uid, keep_code=False),
    )
    if kept := [(remote, folder) for remote, folder in left.items() if folder]:
        remark("the files that the job has written are left:" + by_host(kept))
    if problems := unreached | errors:
        again = f"spmdjob delete {job.name} --ssh {','.join(fleet.site.names)}"
        if fleet.site.machines[0].tpu_vm:
            again = f"spmdjob delete {job.name}"
        return (
            f"{job.name} is deleted from all but these hosts, where it may still run; "
            f"when they answer, run `{again}`:{by_host(problems.items())}"
        )
    site.forget(job.name, fleet.site)
    return None
