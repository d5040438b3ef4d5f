"""The rules of a restart, one at a time."""

import math
from collections import Counter

import pytest

from spmd_supervisor.protocol import wire
from spmdjob.api.shape import FIRST_HOST
from spmdjob.api.status import FailureKind
from spmdjob.cli.views.narration import exit_code
from spmdjob.decide.pace import look_seconds
from spmdjob.decide.world import Evidence, Node
from tests.unit.rig import PEER_ERROR, Rig

EVICTED = Evidence("Evicted", "evicted")


def test_the_culprit_is_named_though_it_is_heard_last_and_followers_are_counted():
    rig = Rig()
    rig.fail(0, PEER_ERROR, ago=5)
    rig.fail(1, "killed by signal SIGABRT", code=134, ago=6, detail="Coordination service died")
    assert rig.decide().phase == "Restarting"
    assert rig.actions.order == wire.Order(0, wire.STOP, grace_seconds=0)
    rig.fail(3, "ValueError: bad row")
    failure = rig.settle()
    assert (failure.slice, failure.host, failure.node, failure.followers) == (1, 1, "node-1-1", 2)
    assert (rig.status.phase, rig.status.attempt, rig.status.restarts) == ("Running", 1, 1)
    assert rig.events[-1].message == (
        "host job-1-1 on node node-1-1 failed: ValueError: bad row (2 other hosts followed)"
    )


def test_a_restart_in_place_is_two_writes_and_a_new_port():
    rig = Rig()
    first, writes = rig.order_for(FIRST_HOST), rig.writes
    rig.fail(2)
    rig.settle()
    assert rig.writes - writes == 2
    assert not rig.actions.touch_hosts
    assert (first.coordinator, rig.order_for(FIRST_HOST).coordinator) == (
        "job-0-0.job:8600",
        "job-0-0.job:8601",
    )


def test_a_supervisor_that_answers_counts_as_up_before_the_kubelet_says_so():
    rig = Rig(hosts=2, restart={"fatalExitCodes": [1]})
    rig.instance(1, running=False)
    rig.fail(0)
    rig.report(0, state=wire.IDLE)
    assert rig.decide().phase == "Restarting", "it has to confirm the stop"
    rig.obey()
    assert (rig.decide().phase, rig.actions.delete) == ("Failed", ()), "its logs are kept"


def test_a_node_that_dies_before_its_kubelet_says_that_the_pod_runs_costs_nothing():
    rig = Rig(hosts=2)
    rig.instance(1, running=False)
    rig.silence(1)
    rig.fail(0, PEER_ERROR)
    failure = rig.settle(after=31)
    assert (failure.host, failure.reason, rig.status.restarts) == (1, "Unresponsive", 0)


def test_peers_get_time_to_save_when_a_signalled_host_ends_before_it_is_heard():
    rig = Rig(hosts=2)
    rig.instance(1, running=False, finished=True, ending=Evidence("Terminated", "it was ended"))
    rig.decide()
    assert rig.actions.order == wire.Order(0, wire.STOP, grace_seconds=30)


def launched_before_the_kubelets_word():
    rig = Rig(hosts=2, started=False, restart={"maxRestarts": 0})
    rig.decide()
    rig.obey()
    rig.instance(1, running=False)
    assert (rig.decide().phase, rig.actions.order.action) == ("Starting", wire.RUN)
    return rig


def test_processes_start_before_the_kubelets_word_but_the_verdict_waits_so_that_logs_can_be_read():
    rig = launched_before_the_kubelets_word()
    rig.report(0, 1, fresh=True, state=wire.IDLE, succeeded=True)
    assert (rig.decide(after=1).phase, rig.actions.order.action) == ("Starting", wire.RUN)
    rig.instance(1, running=True)
    assert rig.decide().phase == "Succeeded"
    assert [event.reason for event in rig.events] == ["Started", "Succeeded"]


def test_a_kubelet_that_never_says_so_does_not_leave_a_job_unwatched():
    rig = launched_before_the_kubelets_word()
    assert rig.decide(after=9).phase == "Starting"
    assert rig.decide(after=2).phase == "Running"
    assert [event.reason for event in rig.events] == ["Started"]


def test_no_attempt_starts_while_a_host_still_runs_the_last():
    rig = Rig()
    rig.fail(0)
    rig.decide()
    rig.report(0, 1, 2, state=wire.IDLE)
    rig.report(3, state=wire.STOPPING)
    assert (rig.decide(after=29).attempt, rig.actions.order.action) == (0, wire.STOP)
    # It cannot be killed, so its pod goes, and the next attempt waits for that too.
    assert (rig.decide(after=2).phase, rig.numbers(rig.actions.delete)) == ("Restarting", [3])


def test_an_eviction_is_free_even_if_a_survivor_exits_1_first():
    rig = Rig(restart={"maxRestarts": 0})
    rig.fail(0, "exit code 1", reason=wire.EXIT_CODE)
    rig.decide()
    rig.obey()
    assert rig.decide(after=1).phase == "Restarting", "failing for good waits for such word"
    rig.instance(2, disruption=EVICTED)
    status = rig.decide(after=1)
    assert [(f.kind, f.slice, f.host) for f in status.failures] == [("Infrastructure", 1, 0)]
    assert (status.restarts, rig.numbers(rig.actions.delete)) == (0, [2])


@pytest.mark.parametrize(("summary", "restarts"), [(PEER_ERROR, 0), ("ValueError", 1)])
def test_late_word_of_a_preemption_refunds_only_what_it_could_have_caused(summary, restarts):
    rig = Rig()
    rig.fail(0, summary)
    rig.settle()
    rig.start()
    assert rig.status.restarts == 1
    rig.instance(3, disruption=EVICTED)
    rig.settle()
    assert rig.status.restarts == restarts


def test_a_planned_stop_lasts_as_long_as_the_leaving_pod_and_exit_0_is_no_success():
    rig = Rig()
    rig.report(1, terminating=True)
    assert rig.decide().phase == "Restarting"
    assert rig.actions.order.grace_seconds == 30
    rig.instance(1, deleted=True, grace_seconds=7)
    rig.decide()
    assert rig.actions.order.grace_seconds == 7
    rig.report(0, 2, 3, succeeded=True)
    assert rig.settle().reason == "PodDeleted"
    assert rig.status.phase == "Restarting"


def test_a_lost_pod_is_replaced_alone_and_its_slice_is_told_its_address():
    rig = Rig()
    kept = {i: host.instance.uid for i, host in rig.hosts.items() if i != (1, 1)}
    del rig.hosts[1, 1]
    rig.start()
    assert {i: rig.hosts[i].instance.uid for i in kept} == kept
    assert [rig.order_for(host).addresses for host in rig.ids] == [
        *[{"job-0-0.job": "ip-0"}] * 2,
        *[{"job-0-0.job": "ip-0", "job-1-1.job": "ip-1"}] * 2,
    ]


@pytest.mark.parametrize("lost", [1, 17, 2240])
def test_an_order_stays_small_however_many_hosts_were_replaced(lost):
    rig = Rig(accelerator="v5p-17920", slices=1)
    for host in rig.ids[-lost:]:
        del rig.hosts[host]
    rig.start()
    orders = [rig.order_for(host) for host in rig.ids]
    assert max(len(wire.encode(order)) for order in orders) < 700
    checked = Counter(name for order in orders for name in order.addresses)
    assert set(checked) == {host.dns_name("job") for host in [rig.ids[0], *rig.ids[-lost:]]}
    assert min(checked.values()) >= wire.MAX_NAMES


@pytest.mark.parametrize(
    ("spec", "doomed"), [({}, [0, 1]), ({"hosts": 4}, [0])], ids=["tpu", "cpu"]
)
def test_a_lost_node_takes_its_tpu_slice_and_is_forced_only_after_a_while(spec, doomed):
    rig = Rig(**spec)
    rig.silence(0)
    rig.host(0, node=Node(rig.now))
    assert rig.settle().reason == "NodeLost"
    assert rig.numbers(rig.actions.delete) == doomed
    rig.instance(0, deleted=True)
    rig.decide(after=29)
    assert rig.actions.force_delete == ()
    rig.decide(after=2)
    assert rig.numbers(rig.actions.force_delete) == [0]


@pytest.mark.parametrize("survivor", [PEER_ERROR, "RuntimeError: in words that we do not know"])
def test_a_dead_node_is_blamed_before_kubernetes_notices_and_then_takes_its_slice(survivor):
    rig = Rig(restart={"maxRestarts": 0})
    rig.silence(2)
    rig.fail(0, survivor, detail="Traceback")
    failure = rig.settle(after=31)
    assert (failure.kind, failure.reason, failure.slice) == ("Infrastructure", "Unresponsive", 1)
    assert (failure.message, rig.numbers(rig.actions.delete)) == ("Traceback", [2])

    rig.instance(2, deleted=True)
    rig.host(2, node=Node(rig.now + 20, "pool-1"))
    status = rig.decide(after=20)
    assert (status.attempt, [failure.reason for failure in status.failures]) == (1, ["NodeLost"])
    assert (rig.numbers(rig.actions.delete), status.recovery.avoided_pools) == ([3], ["pool-1"])


def test_a_new_operator_dials_a_host_before_it_takes_its_node_for_lost():
    rig = Rig()
    rig.decide(after=1000)
    rig.host(0, node=Node(0), report=None, connected=False, silent_since=rig.now)
    assert rig.decide(after=5).phase == "Running"
    assert rig.decide(after=6).phase == "Restarting"


def test_a_deletion_a_minute_later_does_not_excuse_another_hosts_failure():
    rig = Rig()
    rig.fail(0, "exit code 3", reason=wire.EXIT_CODE, code=3)
    rig.settle()
    rig.start()
    rig.decide(after=60)
    del rig.hosts[1, 1]
    rig.settle()
    assert [failure.reason for failure in rig.status.failures] == ["ExitCode", "PodDeleted"]


def test_a_script_that_keeps_sending_its_supervisor_sigterm_is_charged_in_the_end():
    rig = Rig(hosts=1, restart={"maxRestarts": 0})
    for _ in range(5):
        rig.start()
        rig.report(0, terminating=True)
        rig.instance(0, running=False, finished=True)
        rig.decide()
    assert (rig.decide(after=5).phase, rig.status.attempt) == ("Failed", 4)


@pytest.mark.parametrize("since", [1000, -math.inf], ids=["not ready", "not in the cache"])
def test_training_goes_on_under_a_node_that_only_looks_lost(since):
    rig = Rig()
    rig.host(0, node=Node(since))
    assert rig.decide(after=100).phase == "Running"
    assert not rig.actions.touch_hosts


def test_silence_alone_kills_nothing_and_stall_clocks_pause():
    rig = Rig(progress={"timeoutSeconds": 10})
    rig.step(5, quiet_seconds=9)
    rig.silence(0, 1, 2, 3)
    status = rig.decide(after=100_000)
    assert (status.phase, status.reason) == ("Running", "HostsUnreachable")
    assert not rig.actions.touch_hosts


def test_fruitless_attempts_back_off_escalate_and_avoid_the_node():
    rig = Rig(restart={"maxRestarts": 9})
    waits, deleted = [], []
    for _ in range(4):
        rig.fail(3)
        rig.settle()
        waits.append(round((rig.status.recovery.not_before or rig.now) - rig.now))
        deleted.append(rig.numbers(rig.actions.delete))
        rig.start()
    assert waits == [0, 1, 2, 4]
    assert deleted == [[], [2, 3], [2, 3], [2, 3]]
    assert rig.status.recovery.avoided_nodes == ["node-1-1"]
    assert sum("node node-1-1 failed first" in event.message for event in rig.events) == 1

    rig.step(1)
    rig.fail(3)
    rig.settle()
    assert (rig.status.phase, rig.actions.delete) == ("Running", ())
    assert (rig.status.restarts, rig.status.recovery.restarts_in_a_row) == (5, 1)


def test_a_new_pod_that_dies_during_a_restart_is_a_failure_of_its_own():
    rig = Rig(restart={"maxRestarts": 1})
    oom = Evidence("OOMKilled", "too much memory", kind=FailureKind.WORKLOAD)
    rig.instance(1, running=False, finished=True, ending=oom)
    rig.settle()
    for _ in range(2):
        rig.obey()
        if (0, 1) in rig.hosts:
            rig.instance(1, running=False, finished=True, ending=oom)
        rig.decide()
    assert (rig.status.phase, rig.status.restarts) == ("Failed", 1)
    assert [failure.attempt for failure in rig.status.failures] == [0, 1]


def test_a_fatal_exit_code_wins_over_an_earlier_error_but_not_over_an_eviction():
    for disruption, phase in [(None, "Failed"), (EVICTED, "Restarting")]:
        rig = Rig(restart={"fatalExitCodes": [42]})
        rig.fail(0, ago=1)
        rig.fail(1, "exit code 42", reason=wire.EXIT_CODE, code=42)
        rig.instance(2, disruption=disruption)
        rig.settle()
        assert rig.status.phase == phase


def test_a_host_that_finished_early_is_blamed_for_the_errors_of_its_peers():
    rig = Rig()
    rig.report(2, state=wire.IDLE, succeeded=True)
    assert rig.decide().phase == "Running"
    rig.fail(0, PEER_ERROR)
    failure = rig.settle()
    assert (failure.reason, failure.slice, failure.host) == ("ExitedEarly", 1, 0)


def test_a_finished_job_is_final_and_frees_every_chip():
    rig = Rig()
    rig.report(0, 1, 2, 3, state=wire.IDLE, succeeded=True)
    status = rig.decide()
    assert [c.type for c in status.conditions if c.status == "True"] == ["Complete", "Finished"]
    assert (rig.actions.order.action, rig.actions.touch_hosts) == (wire.EXIT, False)
    rig.instance(0, running=False, finished=True)
    rig.instance(1, disruption=EVICTED)
    del rig.hosts[1, 1]
    assert rig.decide(after=11) == status
    assert (rig.numbers(rig.actions.expire), rig.actions.create) == ([1, 2], ())


def test_an_error_that_speaks_of_preemption_is_still_the_workloads():
    rig = Rig()
    rig.fail(0, "RuntimeError: preempted while saving: RESOURCE_EXHAUSTED", detail="Traceback")
    failure = rig.settle()
    assert (failure.kind, failure.reason, failure.message) == ("Workload", "Exception", "Traceback")


def test_a_spec_that_changed_unseen_stops_the_old_pods_in_good_order_and_for_nothing():
    rig = Rig()
    rig.respecify(slices=1, image="newer")
    rig.decide()
    assert (rig.actions.order.grace_seconds, rig.actions.touch_hosts) == (30, False)
    rig.obey()
    rig.decide()
    assert (len(rig.actions.delete), rig.actions.create) == (4, ())
    rig.obey()
    rig.start()
    assert (len(rig.hosts), rig.status.restarts, rig.status.failures) == (2, 0, [])


def test_the_start_timeout_is_for_each_attempt_and_does_not_count_suspension():
    rig = Rig(startTimeoutSeconds=100)
    rig.decide(after=1000)
    del rig.hosts[0, 1]
    rig.settle()
    assert rig.decide(after=90).phase == "Restarting"
    rig.respecify(suspend=True)
    rig.decide()
    rig.respecify(suspend=False)
    rig.decide(after=1000)
    assert rig.decide(after=90).phase == "Pending"
    status = rig.decide(after=11)
    assert (status.phase, exit_code(status)) == ("Failed", 3)
    assert status.message.startswith("attempt 1 did not start within 100 s: ")


def test_the_deadline_counts_from_the_last_resume():
    rig = Rig(activeDeadlineSeconds=100)
    rig.decide(after=90)
    rig.respecify(suspend=True)
    for _ in range(2):
        rig.decide()
        rig.obey()
    rig.respecify(suspend=False)
    rig.start()
    assert rig.decide(after=90).reason == "Running"
    assert rig.decide(after=11).reason == "Stopping"
    rig.obey()
    assert (rig.decide().reason, rig.status.attempt) == ("DeadlineExceeded", 1)


def test_status_stays_small_however_much_fails():
    rig = Rig(hosts=500, restart={"maxRestarts": 99})
    for attempt in range(8):
        rig.step(attempt)
        for host in range(500):
            rig.fail(host, "x" * wire.MAX_LINE, detail="y" * wire.MAX_DETAIL)
        rig.settle()
        rig.start()
    assert [failure.attempt for failure in rig.status.failures] == [3, 4, 5, 6, 7]
    assert len(rig.status.model_dump_json()) < 30_000


def test_many_jobs_are_each_looked_at_less_often_but_not_one_that_is_recovering():
    rig = Rig()
    assert [look_seconds(rig.status, 4, jobs) for jobs in (1, 50, 200, 5000)] == [1, 1, 4, 10]
    rig.fail(0)
    assert look_seconds(rig.decide(), 4, 5000) == 1
