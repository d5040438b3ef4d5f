"""What all of an operator's jobs share."""

from dataclasses import dataclass, field

from spmdjob.api_server import Api
from spmdjob.cluster.traffic import Traffic
from spmdjob.cluster.view import View
from spmdjob.decide.world import Claim
from spmdjob.pods.scheduling import Site


@dataclass(frozen=True)
class Context:
    api: Api
    view: View
    site: Site
    key: bytes
    placement_seconds: float
    # By job UID. It is all that one job's decisions know of another.
    claims: dict[str, Claim] = field(default_factory=dict)
    # The UIDs of the jobs that are not at rest.
    active: set[str] = field(default_factory=set)
    traffic: Traffic = field(default_factory=Traffic)
