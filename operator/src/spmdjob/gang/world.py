"""All that `decide` may know beyond the job. In local mode, a supervisor stands for a pod."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from spmd_supervisor.wire import Report
from spmdjob.api.base import Json
from spmdjob.api.shape import HostId, Shape
from spmdjob.api.status import FailureKind

# A node that the cache has not heard of may simply be newer than the cache.
_NEW_POD_SECONDS = 30
# Every supervisor is silent to an operator that has only just started.
_DIAL_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Trouble:
    """Something that Kubernetes says about a pod."""

    reason: str
    summary: str
    detail: str = ""
    kind: FailureKind = FailureKind.INFRASTRUCTURE
    time: float | None = None
    exit_code: int | None = None


@dataclass(frozen=True, slots=True)
class Pod:
    id: HostId
    uid: str
    first_attempt: int
    created: float
    node: str | None = None
    address: str | None = None
    # The supervisor has been started, and has not ended.
    running: bool = False
    # Every container has ended, so the pod holds no chips.
    finished: bool = False
    deleted: bool = False
    # It has been given a deadline that has passed, so the kubelet is ending it.
    expired: bool = False
    grace_seconds: float = 30
    priority: int = 0
    round: int = 0
    # Of the spec that it was made from. Local mode, whose spec cannot change, has none.
    revision: str | None = None
    # It waits behind our scheduling gate for its slice to have a pool.
    gated: bool = False
    # The pool that the operator has bound it to.
    pin: str | None = None
    # When the node controller marked it unready, for an operator that may not read nodes.
    orphaned: float | None = None
    scheduled: float | None = None
    # The scheduler finds no node for it, and is not making room by preemption.
    unplaceable: bool = False
    tolerates_maintenance: bool = False
    # Why it is not running yet, where that is more than a matter of time.
    obstacle: Trouble | None = None
    # The platform's notice that it is taking the pod away.
    disruption: Trouble | None = None
    ending: Trouble | None = None


@dataclass(frozen=True, slots=True)
class Node:
    # Minus infinity for a node that no longer exists.
    unready_since: float | None = None
    # Empty if the node has no pool label. None if that is not known.
    pool: str | None = None
    maintenance: bool = False


@dataclass(frozen=True, slots=True)
class Host:
    pod: Pod
    # The last one heard, even if the supervisor has been silent since.
    report: Report | None = None
    connected: bool = False
    silent_since: float | None = None
    link_error: str = ""
    node: Node = Node()

    def report_of(self, attempt: int) -> Report | None:
        return self.report if self.report and self.report.attempt == attempt else None

    def silent_for(self, now: float) -> float:
        return 0 if self.silent_since is None else now - self.silent_since

    def node_lost(self, now: float) -> bool:
        """It takes two witnesses: a kubelet can fail while the training on its node goes on."""
        if self.node.unready_since is None or self.connected:
            return False
        if self.pod.running and self.silent_for(now) < _DIAL_SECONDS:
            return False
        is_new = now - (self.pod.scheduled or self.pod.created) < _NEW_POD_SECONDS
        return self.report is not None or not is_new

    @property
    def due_for_maintenance(self) -> bool:
        # A pod that tolerates the taint would only come back to the same node.
        return self.node.maintenance and not self.pod.tolerates_maintenance

    def loses_its_node(self, now: float) -> bool:
        return self.node_lost(now) or self.due_for_maintenance


@dataclass(frozen=True)
class Refusal:
    """The last attempt to create something failed."""

    message: str
    permanent: bool = False

    @property
    def over_quota(self) -> bool:
        return "exceeded quota" in self.message


@dataclass(frozen=True)
class Claim:
    """A job that holds some of the nodes or quota that it needs, and waits for the rest."""

    job: str
    wants: str
    reservation: str | None
    # By priority, then age. The lowest keeps what it holds.
    seniority: tuple[int, float, str]
    since: float


@dataclass(frozen=True)
class Queue:
    """What Kueue has to say about a job."""

    workload: Json | None = None
    # The flavors' selectors and tolerations, by the flavor's name.
    flavors: Mapping[str, Json] = field(default_factory=dict)
    # Why Kueue cannot be asked.
    problem: str | None = None
    # The problem is that there is no Kueue to ask, so the job cannot be holding its quota.
    absent: bool = False


@dataclass(frozen=True)
class World:
    now: float
    shape: Shape
    hosts: Mapping[HostId, Host] = field(default_factory=dict)
    refusal: Refusal | None = None
    # How long to wait for word of a preemption before failing a job for good.
    evidence_seconds: float = 3
    # How long a job may hold part of what it needs before it tries elsewhere, or makes way.
    placement_seconds: float = 120
    claims: Collection[Claim] = ()
    # None if the job has nothing to do with Kueue.
    queue: Queue | None = None

    def reports(self, attempt: int) -> Mapping[HostId, Report]:
        return self._reports_by_attempt.get(attempt, {})

    @cached_property
    def _reports_by_attempt(self) -> Mapping[int, Mapping[HostId, Report]]:
        heard: dict[int, dict[HostId, Report]] = defaultdict(dict)
        for host_id, host in self.hosts.items():
            if host.report is not None:
                heard[host.report.attempt][host_id] = host.report
        return heard

    def missing(self) -> Iterable[HostId]:
        if len(self.hosts) == self.shape.hosts:
            return ()
        return (host_id for host_id in self.shape.host_ids() if host_id not in self.hosts)


def name_hosts(job_name: str, hosts: Iterable[HostId]) -> str:
    """The first few by name and the rest as a count, so that a message stays short at any size."""
    ordered = sorted(hosts)
    names = [host.name(job_name) for host in ordered[:3]]
    if len(ordered) > len(names):
        names.append(f"{len(ordered) - len(names)} more")
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
