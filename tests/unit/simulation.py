"""A cluster in miniature, on a fake clock, for `decide` to run a job on while things go wrong.

Messages are lost and repeated, caches lag, and operators die between any two of their actions.
Two of them may run at once. Status goes through JSON and a conditional write, as it really does.
"""

import itertools
import random
from dataclasses import dataclass, field, replace

from spmd_supervisor import wire
from spmd_supervisor.wire import Fault, Report
from spmdjob.api.status import Phase, Status
from spmdjob.gang.decide import decide
from spmdjob.gang.launching import is_launched
from spmdjob.gang.world import Host, Node, Pod, Trouble, World
from tests.jobs import job

LAST_STEP = 12
PEER_ERROR = "XlaRuntimeError: Gloo all-reduce failed: Connection closed by peer"


@dataclass
class Machine:
    """A pod, its node and its supervisor, which follows the real one's rules for orders."""

    pod: Pod
    report: Report = field(default_factory=Report)
    kill_at: float | None = None
    gone_at: float | None = None
    died_at: float | None = None
    hung: bool = False
    # The supervisor has started, which the kubelet says only later.
    started: bool = False

    @property
    def busy(self):
        return self.answers and self.report.state != wire.IDLE

    @property
    def answers(self):
        return self.started and not self.pod.finished and self.died_at is None

    def change(self, **fields):
        self.report = replace(self.report, **fields)

    def fail(self, summary, now):
        self.change(state=wire.IDLE, failure=Fault(wire.EXCEPTION, now, 1, summary))

    def obey(self, order, now):
        """Returns whether this starts a process."""
        if order.attempt < self.report.attempt:
            return False
        if order.attempt > self.report.attempt:
            starts = order.action == wire.RUN and not self.report.terminating
            state = wire.RUNNING if starts else wire.IDLE
            self.report = Report(order.attempt, state, terminating=self.report.terminating)
            self.kill_at, self.hung = None, False
            if order.action != wire.EXIT:
                return starts
        if order.action == wire.RUN:
            stacks = f'Thread 0x1\n  File "t.py", line {1 + self.hung} in f\n'
            self.change(stacks_request=order.stacks_request, stacks=stacks)
        elif order.action == wire.EXIT:
            self.end()
        elif self.busy:
            self.change(state=wire.STOPPING)
            self.kill_at = min(self.kill_at or now + 1e9, now + order.grace_seconds)
        return False

    def end(self):
        ending = Trouble("Terminated", "its container was ended")
        self.pod = replace(self.pod, running=False, finished=True, ending=ending)


@dataclass
class Operator:
    """What one operator believes. A new one has read everything afresh."""

    version: int
    job: object
    pods: dict
    reports: dict = field(default_factory=dict)
    silent_since: dict = field(default_factory=dict)


class Simulation:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.now = 1_000_000.0
        self.always_fails = chance.random() < 0.15
        shape = chance.choice([{"hosts": 1}, {"hosts": 3}, {"accelerator": "v4-16", "slices": 2}])
        self.job = job(
            **shape,
            restart={
                "maxRestarts": 2 if self.always_fails else 99,
                "mode": chance.choice(["InPlace", "InPlace", "Recreate"]),
            },
            progress={"timeoutSeconds": 40, "firstStepTimeoutSeconds": 80},
        )
        self.version = 0
        self.machines = {}
        self.uids = itertools.count()
        self.saved_step = 0
        self.faults_left = chance.randint(0, 5)
        self.operators = [self.new_operator() for _ in range(chance.choice([1, 1, 2]))]
        self.in_flight = []
        # By attempt: whether the workload did wrong, and whether the platform did.
        self.own_faults, self.platform_faults = set(), set()
        self.failures = {}

    @property
    def status(self):
        return self.job.status or Status()

    def new_operator(self):
        return Operator(self.version, self.job, {i: m.pod for i, m in self.machines.items()})

    def run(self):
        for _ in range(3000):
            self.now += self.chance.choice([0.1, 1, 1, 4])
            self.tick_pods()
            self.tick_training()
            self.misbehave()
            for index in range(len(self.operators)):
                self.operate(index)
            self.deliver()
            if self.status.phase.final and all(m.pod.finished for m in self.machines.values()):
                return
        raise AssertionError(f"the job never ended: {self.status}\n{self.machines}")

    def tick_pods(self):
        for host_id, machine in list(self.machines.items()):
            pod = machine.pod
            if machine.died_at is not None:
                continue
            if machine.kill_at is not None and self.now >= machine.kill_at:
                machine.change(state=wire.IDLE)
            if machine.gone_at is not None and (self.now >= machine.gone_at or not machine.busy):
                machine.end()
                if self.chance.random() < 0.5:
                    del self.machines[host_id]
            elif pod.expired:
                machine.end()
            elif not pod.running and not pod.finished and self.chance.random() < 0.5:
                running = machine.started or self.chance.random() < 0.5
                machine.pod = replace(pod, running=running, node=f"node-{pod.uid}", address="ip")
                machine.started = True

    def tick_training(self):
        attempt = self.status.attempt
        machines = list(self.machines.values())
        active = [m for m in machines if m.answers and m.report.state == wire.RUNNING]
        if not active:
            return
        whole = len(active) == self.job.spec.shape.hosts and not any(m.hung for m in active)
        for machine in active:
            report = machine.report
            waited = self.now - self.started
            quiet = 0 if whole else self.now - self.moved
            machine.change(running_seconds=waited, quiet_seconds=quiet)
            if whole:
                step = self.saved_step if report.step is None else report.step + 1
                machine.change(step=step, source=wire.RUNTIME, advanced=report.step is not None)
            elif attempt in self.own_faults | self.platform_faults and self.chance.random() < 0.3:
                lost_a_peer = len(active) < self.job.spec.shape.hosts and report.step is not None
                if lost_a_peer:
                    machine.fail(PEER_ERROR, self.now)
        if whole:
            self.moved, step = self.now, active[0].report.step
            if self.always_fails and step == 3:
                self.own_faults.add(attempt)
                active[-1].fail("ValueError", self.now)
            elif step >= LAST_STEP:
                for machine in active:
                    machine.change(state=wire.IDLE, succeeded=True)
            elif step % 5 == 0:
                self.saved_step = step

    def misbehave(self):
        if self.job.spec.suspend and self.chance.random() < 0.1:
            self.store(self.job.model_copy(update={"spec": self.unsuspended}))
        if not (self.faults_left and self.machines and self.chance.random() < 0.15):
            return
        self.faults_left -= 1
        machine = self.chance.choice(list(self.machines.values()))
        fault = self.chance.choice(["raise", "hang", "evict", "delete", "node", "suspend"])
        if fault in ("raise", "hang"):
            if machine.answers and machine.report.state == wire.RUNNING:
                self.own_faults.add(machine.report.attempt)
                machine.hung = fault == "hang"
                if fault == "raise":
                    machine.fail("ValueError", self.now)
            return
        self.platform_faults.add(self.status.attempt)
        if fault == "evict":
            notice = Trouble("Evicted", "evicted", time=self.now)
            machine.pod = replace(machine.pod, disruption=notice)
            self.delete(machine.pod)
        elif fault == "delete":
            del self.machines[machine.pod.id]
        elif fault == "node" and machine.pod.node and not machine.pod.finished:
            machine.died_at = machine.died_at or self.now
        elif fault == "suspend" and not self.job.spec.suspend:
            self.unsuspended = self.job.spec
            spec = self.job.spec.model_copy(update={"suspend": True})
            self.store(self.job.model_copy(update={"spec": spec}))

    def store(self, changed):
        self.job, self.version = changed, self.version + 1

    def delete(self, pod, *, force=False):
        machine = self.machines.get(pod.id)
        if machine is None or machine.pod.uid != pod.uid:
            return
        if force:
            assert machine.died_at is not None, "only a pod on a dead node may be forced"
            del self.machines[pod.id]
        elif not machine.pod.deleted:
            machine.pod = replace(machine.pod, deleted=True)
            machine.gone_at = self.now + 30
            machine.change(terminating=True, **({"state": wire.STOPPING} if machine.busy else {}))

    def observe(self, operator):
        if self.chance.random() < 0.7:
            operator.pods = {i: m.pod for i, m in self.machines.items()}
        if self.chance.random() < 0.5:
            operator.version, operator.job = self.version, self.job
        hosts = {}
        for host_id, pod in operator.pods.items():
            machine = self.machines.get(host_id)
            machine = machine if machine and machine.pod.uid == pod.uid else None
            if machine and machine.answers and pod.address and self.chance.random() < 0.9:
                operator.reports[pod.uid] = machine.report
                operator.silent_since[pod.uid] = None
            elif operator.silent_since.get(pod.uid) is None:
                operator.silent_since[pod.uid] = self.now
            silent = operator.silent_since[pod.uid]
            started = pod.running or (pod.uid in operator.reports and not pod.finished)
            noticed = machine and machine.died_at and machine.died_at + 45
            hosts[host_id] = Host(
                pod,
                operator.reports.get(pod.uid),
                connected=silent is None,
                silent_since=silent if started else None,
                node=Node(noticed if noticed and noticed < self.now else None),
            )
        return World(self.now, self.job.spec.shape, hosts)

    def operate(self, index):
        operator = self.operators[index]
        world = self.observe(operator)
        decision = decide(operator.job, world)
        for _ in self.carry_out(operator, decision, world):
            if self.chance.random() < 0.02:
                self.operators[index] = self.new_operator()
                return

    def carry_out(self, operator, decision, world):
        """Yields before each thing that it does, since it may die there."""
        actions = decision.actions
        yield
        if (decision.status or actions.touch_pods) and operator.version != self.version:
            return
        if decision.status is not None:
            status = Status.model_validate(decision.status.to_json())
            self.check(self.status, status)
            self.store(self.job.model_copy(update={"status": status}))
            operator.version, operator.job = self.version, self.job
        for host in world.hosts.values():
            if host.connected:
                yield
                self.in_flight.append((host.pod, actions.order_for(host.pod.id)))
        for pod in actions.delete:
            yield
            self.delete(pod)
        for pod in actions.force_delete:
            self.delete(pod, force=True)
        for pod in actions.expire:
            if machine := self.machines.get(pod.id):
                machine.pod = replace(machine.pod, expired=True)
        for host_id in actions.create:
            yield
            status = operator.job.status
            pod = Pod(
                host_id, str(next(self.uids)), status.attempt, self.now, round=status.recovery.round
            )
            self.machines.setdefault(host_id, Machine(pod))

    def deliver(self):
        self.chance.shuffle(self.in_flight)
        for pod, order in self.in_flight:
            machine = self.machines.get(pod.id)
            reachable = machine and machine.pod.uid == pod.uid and machine.answers
            if reachable and self.chance.random() < 0.7 and machine.obey(order, self.now):
                self.check_start(order)
                self.started = self.moved = self.now
        self.in_flight = [message for message in self.in_flight if self.chance.random() < 0.2]

    def check_start(self, order):
        assert order.attempt <= self.status.attempt, "no run before its write"
        if order.attempt == self.status.attempt:
            assert order.attempt in self.ordered_to_run, "no run before its write"
        others = {m.report.attempt for m in self.machines.values() if m.busy}
        assert others == {order.attempt}, "one attempt at a time"

    ordered_to_run = frozenset()

    def check(self, before, after):
        if before.phase.final:
            assert (after.phase, after.failures) == (before.phase, before.failures), (
                "final is final"
            )
        if is_launched(after):
            self.ordered_to_run |= {after.attempt}
        assert after.attempt >= before.attempt
        attempts = [failure.attempt for failure in after.failures]
        assert attempts == sorted(set(attempts)), "one failure to an attempt"
        self.failures |= {failure.attempt: failure for failure in after.failures}
        charged = [f for f in self.failures.values() if f.kind != "Infrastructure"]
        assert after.restarts == len(charged) - (after.phase is Phase.FAILED), "one charge a fault"
