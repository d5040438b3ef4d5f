"""All that `decide` may know beyond the job. A backend fills in what it has, and no more."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.wire import Report
from spmdjob.api.job import SPMDJob
from spmdjob.api.shape import HostId, Shape
from spmdjob.api.status import FailureKind

# A node that the backend has not heard of may simply be newer than its knowledge.
_NEW_INSTANCE_SECONDS = 30
# Every supervisor is silent to a loop that has only just started.
_DIAL_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Evidence:
    """Something seen on one host that may explain why an attempt ended."""

    reason: str
    summary: str
    detail: str = ""
    kind: FailureKind = FailureKind.INFRASTRUCTURE
    time: float | None = None
    exit_code: int | None = None
    # It is put down to the platform, though the workload may have brought it about.
    suspect: bool = False
    # An eviction from a node that was short of memory.
    for_memory: bool = False
    # A disruption with no notice, so the host cannot take part in a last save.
    abrupt: bool = False


class Obstacle(NamedTuple):
    """Why an instance is not running yet, where that is more than a matter of time."""

    reason: str
    summary: str


@dataclass(frozen=True, slots=True)
class Scheduling:
    """How an instance gets its node, on a backend that has a scheduler."""

    priority: int = 0
    # It is kept from the scheduler until its slice has a pool.
    awaits_pool: bool = False
    # The pool that it has been bound to.
    pool: str | None = None
    # When it was given its node.
    placed: float | None = None
    # The scheduler finds no node for it, and is not making room by preemption.
    unplaceable: bool = False


@dataclass(frozen=True, slots=True)
class Instance:
    """One life of a host's supervisor. It lasts through attempts, until it is replaced."""

    id: HostId
    uid: str
    first_attempt: int
    created: float
    node: str | None = None
    address: str | None = None
    # The backend says that the supervisor has been started, and has not ended.
    running: bool = False
    # Nothing of it runs any more, so it holds no chips.
    finished: bool = False
    deleted: bool = False
    # It has been told to end, but is kept for its logs.
    expired: bool = False
    port: int = wire.PORT
    grace_seconds: float = 30
    wave: int = 0
    # Of the spec that it was made from. None where the spec cannot change.
    revision: str | None = None
    # Where its supervisor and runtime came from. None if it does not say.
    release: str | None = None
    scheduling: Scheduling = Scheduling()
    obstacle: Obstacle | None = None
    # The platform's notice that it is taking the instance away.
    disruption: Evidence | None = None
    ending: Evidence | None = None


@dataclass(frozen=True, slots=True)
class Node:
    # Minus infinity for a node that no longer exists.
    unready_since: float | None = None
    # Empty if the node is in no pool. None if that is not known.
    pool: str | None = None
    # It is about to be taken down, and a new instance would go elsewhere.
    maintenance: bool = False


@dataclass(frozen=True, slots=True)
class Host:
    instance: Instance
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
        """It takes two witnesses: a node can seem lost while the training on it goes on."""
        if self.node.unready_since is None or self.connected:
            return False
        instance = self.instance
        if instance.running and self.silent_for(now) < _DIAL_SECONDS:
            return False
        is_new = now - (instance.scheduling.placed or instance.created) < _NEW_INSTANCE_SECONDS
        return self.report is not None or not is_new

    def loses_its_node(self, now: float) -> bool:
        return self.node_lost(now) or self.node.maintenance


@dataclass(frozen=True)
class Refusal:
    """The last try at creating an instance, or something that instances need, failed."""

    message: str
    permanent: bool = False
    over_quota: bool = False
    # The job needs more than the whole quota.
    never_fits: bool = False
    # The slices whose instances were refused. None if it holds up every slice.
    slices: frozenset[int] | None = None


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
class Ticket:
    """A job's place in a queue."""

    # It was made for the job's present spec and queue.
    current: bool = True
    has_quota: bool = False
    admitted: bool = False
    # The queue has asked for its quota back.
    evicted: bool = False
    # What the queue has been told: that all hosts are up, and that the job has ended.
    hosts_up: bool = False
    finished: bool = False
    # The queue's own words for why the job may not run.
    explanation: str = ""


@dataclass(frozen=True)
class Queue:
    # None for a job that has left its queue, and still has a ticket there.
    name: str | None
    ticket: Ticket | None = None
    # Why the queue cannot be asked.
    problem: str | None = None
    # The problem is that there is no queue to ask, so the job cannot be holding its quota.
    absent: bool = False


class Terms(NamedTuple):
    """A backend's words, for messages."""

    # What users call an instance.
    instance: str
    # Says that `{hosts}` cannot be reached, with the link's `{error}` and the fix.
    unreachable: str


@dataclass(frozen=True)
class World:
    now: float
    shape: Shape
    terms: Terms
    hosts: Mapping[HostId, Host] = field(default_factory=dict)
    # Hosts whose instances have been created, and cannot be seen yet.
    awaited: Collection[HostId] = ()
    # Says why this backend could never make instances for a job. It is pure, but not cheap.
    spec_problem: Callable[[SPMDJob], str | None] = field(default=lambda job: None)
    refusal: Refusal | None = None
    # It is too soon after a refusal to try again.
    cooling_off: bool = False
    # How long to wait for word of a preemption before failing a job for good.
    evidence_seconds: float = 3
    # How long a job may hold part of what it needs before it tries elsewhere, or makes way.
    placement_seconds: float = 120
    claims: Collection[Claim] = ()
    # None if the job has nothing to do with a queue. Its ticket is for the job's smallest size.
    queue: Queue | None = None
    # In an elastic job with a queue, each slice beyond those has a ticket of its own.
    slice_queues: Mapping[int, Queue] = field(default_factory=dict)
    # Why `hosts` may be out of date, and why nothing is known of their nodes.
    hosts_problem: str | None = None
    nodes_problem: str | None = None
    # The error that ended the last pass.
    error: str | None = None
    # The release that a new instance would have.
    release: str | None = None
    # For a new job. None on a backend whose hosts need no names.
    names_per_service: int | None = None
    # Each host has one machine for good, so there is no other node or pool to move to.
    fixed_nodes: bool = False
    # For a view of part of the job: its slices, and the world that it was taken from.
    only: Sequence[int] | None = None
    source: "World | None" = None

    def of(self, slices: Iterable[int]) -> "World":
        """The world of some slices, to which the others are neither present nor missing."""
        only = frozenset(slices)
        refusal = self.refusal
        if refusal and refusal.slices is not None and not refusal.slices & only:
            refusal = None
        present = (i for slice_id in sorted(only) for i in self._by_slice.get(slice_id, ()))
        return replace(
            self,
            hosts={i: self.hosts[i] for i in present},
            awaited=frozenset(i for i in self.awaited if i.slice in only),
            refusal=refusal,
            only=sorted(only),
            source=self.whole,
        )

    @property
    def has_pools(self) -> bool:
        """Whether a slice's nodes come and go together."""
        return self.shape.multi_host_tpu and not self.fixed_nodes

    @property
    def whole(self) -> "World":
        return self.source or self

    @cached_property
    def any_answers(self) -> bool:
        """If no supervisor of the job answers, the fault is the network's, and not any host's."""
        if self.source:
            return self.source.any_answers
        return any(host.connected for host in self.hosts.values())

    @property
    def all_answer(self) -> bool:
        return all(host.connected for host in self.hosts.values())

    @cached_property
    def revisions(self) -> Collection[str]:
        if self.source:
            return self.source.revisions
        return {one.revision for one in self.instances if one.revision is not None}

    @cached_property
    def _by_slice(self) -> Mapping[int, Sequence[HostId]]:
        present: dict[int, list[HostId]] = defaultdict(list)
        for host_id in self.hosts:
            present[host_id.slice].append(host_id)
        return present

    @property
    def slices(self) -> Sequence[int]:
        return range(self.shape.slices) if self.only is None else self.only

    @property
    def hosts_wanted(self) -> int:
        return len(self.slices) * self.shape.hosts_per_slice

    @property
    def queue_problem(self) -> str | None:
        """Why it is not known whether the job may run, and on which nodes."""
        return self.queue.problem if self.queue and self.queue.name else None

    @cached_property
    def instances(self) -> Sequence[Instance]:
        return [host.instance for host in self.hosts.values()]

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
        if len(self.hosts) == self.hosts_wanted:
            return ()
        wanted = (i for slice_id in self.slices for i in self.shape.slice_host_ids(slice_id))
        return (host_id for host_id in wanted if host_id not in self.hosts)


def name_hosts(job_name: str, hosts: Iterable[HostId]) -> str:
    """The first few by name and the rest as a count, so that a message stays short at any size."""
    ordered = sorted(hosts)
    return listed([host.name(job_name) for host in ordered[:3]], len(ordered))


def name_slices(shape: Shape, slices: Iterable[int]) -> str:
    ordered = sorted(slices)
    noun = ("island" if shape.islands else "slice") + "s" * (len(ordered) > 1)
    return f"{noun} {listed(list(map(str, ordered[:3])), len(ordered))}"


def listed(names: list[str], total: int) -> str:
    if total > len(names):
        names = [*names, f"{total - len(names)} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
