"""Submit, follow and manage jobs from Python. The `spmdjob` command is built on this.

    with Client() as client:
        job = client.submit("job.yaml", code=".")
        for line in client.logs(job, follow=True):
            print(line.text)
        job = client.wait(job)

The names exported here are public. The modules are not.
"""

from spmdjob.access.folding import LogLine
from spmdjob.access.results import CommandResult
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId
from spmdjob.api.status import Failure, Phase, Status
from spmdjob.client.blocking import Client
from spmdjob.errors import AlreadyExists, ClusterError, Invalid, NotFound, SPMDJobError

__all__ = [
    "AlreadyExists",
    "Client",
    "ClusterError",
    "CommandResult",
    "Failure",
    "HostId",
    "Invalid",
    "LogLine",
    "NotFound",
    "Phase",
    "SPMDJob",
    "SPMDJobError",
    "Status",
]
