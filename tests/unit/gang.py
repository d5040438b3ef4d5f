"""A running job on a fake clock, whose hosts a test changes by hand."""

from dataclasses import replace

from spmd_supervisor import wire
from spmd_supervisor.wire import Fault, Report
from spmdjob.api.shape import HostId
from spmdjob.api.spec import Spec
from spmdjob.api.status import Status
from spmdjob.gang.decide import decide
from spmdjob.gang.names import revision
from spmdjob.gang.world import Host, Node, Pod, World
from tests.jobs import job

PEER_ERROR = "JaxRuntimeError: Gloo all-reduce failed: Connection closed by peer"


class Gang:
    """Hosts are named by process id. By default there are two slices of two."""

    def __init__(self, *, started=True, **spec):
        self.job = job(**spec if "hosts" in spec else {"accelerator": "v4-16", "slices": 2} | spec)
        self.shape = self.job.spec.shape
        self.ids = list(self.shape.host_ids())
        self.now, self.hosts, self.events, self.writes = 1000.0, {}, [], 0
        self.surroundings = {}
        if started:
            self.start()

    @property
    def status(self):
        return self.job.status

    def decide(self, after=0.0):
        self.now += after
        self.world = World(self.now, self.shape, dict(self.hosts), **self.surroundings)
        decision = decide(self.job, self.world)
        if decision.status is not None:
            self.writes += 1
            stored = Status.model_validate(decision.status.to_json())
            self.job = self.job.model_copy(update={"status": stored})
        self.events += decision.events
        self.actions = decision.actions
        return self.status

    def start(self):
        """Do as the operator says until the next attempt is running."""
        while self.decide(after=1 if self.status else 0).phase != "Running":
            assert not self.status.phase.final, self.status
            self.obey()
        self.report(*range(self.shape.hosts), fresh=True, state=wire.RUNNING)

    def obey(self):
        for pod in (*self.actions.delete, *self.actions.force_delete):
            del self.hosts[pod.id]
        for host_id in self.actions.create:
            name, attempt = host_id.name("node"), self.status.attempt
            pod = Pod(host_id, f"{name}@{self.now}", attempt, self.now, name, f"ip-{attempt}", True)
            pod = replace(pod, round=self.status.recovery.round, revision=revision(self.job))
            self.hosts[host_id] = Host(pod, Report(), True, node=Node(pool=f"pool-{host_id.slice}"))
        if self.status.recovery.stop:
            heard = [
                n for n, i in enumerate(self.ids) if i in self.hosts and self.hosts[i].connected
            ]
            self.report(*heard, attempt=self.status.attempt, state=wire.IDLE)

    def respecify(self, **changes):
        spec = Spec.model_validate(self.job.spec.to_json() | changes)
        self.job, self.shape = self.job.model_copy(update={"spec": spec}), spec.shape

    def host(self, *numbers, **fields):
        for host_id in (self.ids[number] for number in numbers):
            self.hosts[host_id] = replace(self.hosts[host_id], **fields)

    def pod(self, number, **fields):
        self.host(number, pod=replace(self.hosts[self.ids[number]].pod, **fields))

    def report(self, *numbers, fresh=False, **fields):
        for number in numbers:
            base = Report(self.status.attempt) if fresh else self.hosts[self.ids[number]].report
            self.host(number, report=replace(base, **fields))

    def step(self, step, **fields):
        fields = {"source": wire.RUNTIME, "advanced": True, "step": step} | fields
        self.report(*range(len(self.ids)), **fields)

    def fail(
        self, number, summary="ValueError", *, ago=0.0, reason=wire.EXCEPTION, code=1, detail=""
    ):
        self.report(number, failure=Fault(reason, self.now - ago, code, summary, detail))

    def silence(self, *numbers):
        self.host(*numbers, connected=False, silent_since=self.now - 20, link_error="no answer")

    def settle(self, after=0.0):
        """Let the hosts stop, and return the failure that is recorded."""
        self.decide()
        self.obey()
        return self.decide(after).failures[-1]

    def numbers(self, pods):
        return sorted(self.shape.process_id(HostId(*pod.id)) for pod in pods)
