"""The rules of a restart, one at a time."""

import math
from collections import Counter

import pytest

from spmd_supervisor import wire
from spmdjob.api.status import FailureKind
from spmdjob.cli.views.narration import exit_code
from spmdjob.gang.decide import look_seconds
from spmdjob.gang.world import Node, Trouble
from tests.unit.gang import PEER_ERROR, Gang

EVICTED = Trouble("Evicted", "evicted")


def test_the_culprit_is_named_though_it_is_heard_last_and_followers_are_counted():
    gang = Gang()
    gang.fail(0, PEER_ERROR, ago=5)
    gang.fail(1, "killed by signal SIGABRT", code=134, ago=6, detail="Coordination service died")
    assert gang.decide().phase == "Restarting"
    assert gang.actions.order == wire.Order(0, wire.STOP, grace_seconds=0)
    gang.fail(3, "ValueError: bad row")
    failure = gang.settle()
    assert (failure.slice, failure.host, failure.node, failure.followers) == (1, 1, "node-1-1", 2)
    assert (gang.status.phase, gang.status.attempt, gang.status.restarts) == ("Running", 1, 1)
    assert gang.events[-1].message == (
        "host job-1-1 on node node-1-1 failed: ValueError: bad row (2 other hosts followed)"
    )


def test_a_restart_in_place_is_two_writes_and_a_new_port():
    gang = Gang()
    first, writes = gang.actions.order, gang.writes
    gang.fail(2)
    gang.settle()
    assert gang.writes - writes == 2
    assert not gang.actions.touch_pods
    assert (first.coordinator, gang.actions.order.coordinator) == (
        "job-0-0.job:8600",
        "job-0-0.job:8601",
    )


def test_a_supervisor_that_answers_counts_as_up_before_the_kubelet_says_so():
    gang = Gang(hosts=2, restart={"fatalExitCodes": [1]})
    gang.pod(1, running=False)
    gang.fail(0)
    gang.report(0, state=wire.IDLE)
    assert gang.decide().phase == "Restarting", "it has to confirm the stop"
    gang.obey()
    assert (gang.decide().phase, gang.actions.delete) == ("Failed", ()), "its logs are kept"


def test_a_node_that_dies_before_its_kubelet_says_that_the_pod_runs_costs_nothing():
    gang = Gang(hosts=2)
    gang.pod(1, running=False)
    gang.silence(1)
    gang.fail(0, PEER_ERROR)
    failure = gang.settle(after=31)
    assert (failure.host, failure.reason, gang.status.restarts) == (1, "Unresponsive", 0)


def test_peers_get_time_to_save_when_a_signalled_host_ends_before_it_is_heard():
    gang = Gang(hosts=2)
    gang.pod(1, running=False, finished=True, ending=Trouble("Terminated", "it was ended"))
    gang.decide()
    assert gang.actions.order == wire.Order(0, wire.STOP, grace_seconds=30)


def launched_before_the_kubelets_word():
    gang = Gang(hosts=2, started=False, restart={"maxRestarts": 0})
    gang.decide()
    gang.obey()
    gang.pod(1, running=False)
    assert (gang.decide().phase, gang.actions.order.action) == ("Starting", wire.RUN)
    return gang


def test_processes_start_before_the_kubelets_word_but_the_verdict_waits_so_that_logs_can_be_read():
    gang = launched_before_the_kubelets_word()
    gang.report(0, 1, fresh=True, state=wire.IDLE, succeeded=True)
    assert (gang.decide(after=1).phase, gang.actions.order.action) == ("Starting", wire.RUN)
    gang.pod(1, running=True)
    assert gang.decide().phase == "Succeeded"
    assert [event.reason for event in gang.events] == ["Started", "Succeeded"]


def test_a_kubelet_that_never_says_so_does_not_leave_a_job_unwatched():
    gang = launched_before_the_kubelets_word()
    assert gang.decide(after=9).phase == "Starting"
    assert gang.decide(after=2).phase == "Running"
    assert [event.reason for event in gang.events] == ["Started"]


def test_no_attempt_starts_while_a_host_still_runs_the_last():
    gang = Gang()
    gang.fail(0)
    gang.decide()
    gang.report(0, 1, 2, state=wire.IDLE)
    gang.report(3, state=wire.STOPPING)
    assert (gang.decide(after=29).attempt, gang.actions.order.action) == (0, wire.STOP)
    # It cannot be killed, so its pod goes, and the next attempt waits for that too.
    assert (gang.decide(after=2).phase, gang.numbers(gang.actions.delete)) == ("Restarting", [3])


def test_an_eviction_is_free_even_if_a_survivor_exits_1_first():
    gang = Gang(restart={"maxRestarts": 0})
    gang.fail(0, "exit code 1", reason=wire.EXIT_CODE)
    gang.decide()
    gang.obey()
    assert gang.decide(after=1).phase == "Restarting", "failing for good waits for such word"
    gang.pod(2, disruption=EVICTED)
    status = gang.decide(after=1)
    assert [(f.kind, f.slice, f.host) for f in status.failures] == [("Infrastructure", 1, 0)]
    assert (status.restarts, gang.numbers(gang.actions.delete)) == (0, [2])


@pytest.mark.parametrize(("summary", "restarts"), [(PEER_ERROR, 0), ("ValueError", 1)])
def test_late_word_of_a_preemption_refunds_only_what_it_could_have_caused(summary, restarts):
    gang = Gang()
    gang.fail(0, summary)
    gang.settle()
    gang.start()
    assert gang.status.restarts == 1
    gang.pod(3, disruption=EVICTED)
    gang.settle()
    assert gang.status.restarts == restarts


def test_a_planned_stop_lasts_as_long_as_the_leaving_pod_and_exit_0_is_no_success():
    gang = Gang()
    gang.report(1, terminating=True)
    assert gang.decide().phase == "Restarting"
    assert gang.actions.order.grace_seconds == 30
    gang.pod(1, deleted=True, grace_seconds=7)
    gang.decide()
    assert gang.actions.order.grace_seconds == 7
    gang.report(0, 2, 3, succeeded=True)
    assert gang.settle().reason == "PodDeleted"
    assert gang.status.phase == "Restarting"


def test_a_lost_pod_is_replaced_alone_and_its_slice_is_told_its_address():
    gang = Gang()
    kept = {i: host.pod.uid for i, host in gang.hosts.items() if i != (1, 1)}
    del gang.hosts[1, 1]
    gang.start()
    assert {i: gang.hosts[i].pod.uid for i in kept} == kept
    assert gang.actions.order.addresses == {"job-0-0.job": "ip-0"}
    assert [gang.actions.order_for(host).addresses for host in gang.ids] == [
        *[{"job-0-0.job": "ip-0"}] * 2,
        *[{"job-0-0.job": "ip-0", "job-1-1.job": "ip-1"}] * 2,
    ]


@pytest.mark.parametrize("lost", [1, 17, 2240])
def test_an_order_stays_small_however_many_hosts_were_replaced(lost):
    gang = Gang(accelerator="v5p-17920", slices=1)
    for host in gang.ids[-lost:]:
        del gang.hosts[host]
    gang.start()
    orders = [gang.actions.order_for(host) for host in gang.ids]
    assert max(len(wire.encode(order)) for order in orders) < 600
    checked = Counter(name for order in orders for name in order.addresses)
    assert set(checked) == {host.dns_name("job") for host in [gang.ids[0], *gang.ids[-lost:]]}
    assert min(checked.values()) >= wire.MAX_NAMES


@pytest.mark.parametrize(
    ("spec", "doomed"), [({}, [0, 1]), ({"hosts": 4}, [0])], ids=["tpu", "cpu"]
)
def test_a_lost_node_takes_its_tpu_slice_and_is_forced_only_after_a_while(spec, doomed):
    gang = Gang(**spec)
    gang.silence(0)
    gang.host(0, node=Node(gang.now))
    assert gang.settle().reason == "NodeLost"
    assert gang.numbers(gang.actions.delete) == doomed
    gang.pod(0, deleted=True)
    gang.decide(after=29)
    assert gang.actions.force_delete == ()
    gang.decide(after=2)
    assert gang.numbers(gang.actions.force_delete) == [0]


@pytest.mark.parametrize("survivor", [PEER_ERROR, "RuntimeError: in words that we do not know"])
def test_a_dead_node_is_blamed_before_kubernetes_notices_and_then_takes_its_slice(survivor):
    gang = Gang(restart={"maxRestarts": 0})
    gang.silence(2)
    gang.fail(0, survivor, detail="Traceback")
    failure = gang.settle(after=31)
    assert (failure.kind, failure.reason, failure.slice) == ("Infrastructure", "Unresponsive", 1)
    assert (failure.message, gang.numbers(gang.actions.delete)) == ("Traceback", [2])

    gang.pod(2, deleted=True)
    gang.host(2, node=Node(gang.now + 20, "pool-1"))
    status = gang.decide(after=20)
    assert (status.attempt, [failure.reason for failure in status.failures]) == (1, ["NodeLost"])
    assert (gang.numbers(gang.actions.delete), status.recovery.avoided_pools) == ([3], ["pool-1"])


def test_a_new_operator_dials_a_host_before_it_takes_its_node_for_lost():
    gang = Gang()
    gang.decide(after=1000)
    gang.host(0, node=Node(0), report=None, connected=False, silent_since=gang.now)
    assert gang.decide(after=5).phase == "Running"
    assert gang.decide(after=6).phase == "Restarting"


def test_a_deletion_a_minute_later_does_not_excuse_another_hosts_failure():
    gang = Gang()
    gang.fail(0, "exit code 3", reason=wire.EXIT_CODE, code=3)
    gang.settle()
    gang.start()
    gang.decide(after=60)
    del gang.hosts[1, 1]
    gang.settle()
    assert [failure.reason for failure in gang.status.failures] == ["ExitCode", "PodDeleted"]


def test_a_script_that_keeps_sending_its_supervisor_sigterm_is_charged_in_the_end():
    gang = Gang(hosts=1, restart={"maxRestarts": 0})
    for _ in range(5):
        gang.start()
        gang.report(0, terminating=True)
        gang.pod(0, running=False, finished=True)
        gang.decide()
    assert (gang.decide(after=5).phase, gang.status.attempt) == ("Failed", 4)


@pytest.mark.parametrize("since", [1000, -math.inf], ids=["not ready", "not in the cache"])
def test_training_goes_on_under_a_node_that_only_looks_lost(since):
    gang = Gang()
    gang.host(0, node=Node(since))
    assert gang.decide(after=100).phase == "Running"
    assert not gang.actions.touch_pods


def test_silence_alone_kills_nothing_and_stall_clocks_pause():
    gang = Gang(progress={"timeoutSeconds": 10})
    gang.step(5, quiet_seconds=9)
    gang.silence(0, 1, 2, 3)
    status = gang.decide(after=100_000)
    assert (status.phase, status.reason) == ("Running", "HostsUnreachable")
    assert not gang.actions.touch_pods


def test_fruitless_attempts_back_off_escalate_and_avoid_the_node():
    gang = Gang(restart={"maxRestarts": 9})
    waits, deleted = [], []
    for _ in range(4):
        gang.fail(3)
        gang.settle()
        waits.append(round((gang.status.recovery.not_before or gang.now) - gang.now))
        deleted.append(gang.numbers(gang.actions.delete))
        gang.start()
    assert waits == [0, 1, 2, 4]
    assert deleted == [[], [2, 3], [2, 3], [2, 3]]
    assert gang.status.recovery.avoided_nodes == ["node-1-1"]
    assert sum("node node-1-1 failed first" in event.message for event in gang.events) == 1

    gang.step(1)
    gang.fail(3)
    gang.settle()
    assert (gang.status.phase, gang.actions.delete) == ("Running", ())
    assert (gang.status.restarts, gang.status.recovery.restarts_in_a_row) == (5, 1)


def test_a_new_pod_that_dies_during_a_restart_is_a_failure_of_its_own():
    gang = Gang(restart={"maxRestarts": 1})
    oom = Trouble("OOMKilled", "too much memory", kind=FailureKind.WORKLOAD)
    gang.pod(1, running=False, finished=True, ending=oom)
    gang.settle()
    for _ in range(2):
        gang.obey()
        if (0, 1) in gang.hosts:
            gang.pod(1, running=False, finished=True, ending=oom)
        gang.decide()
    assert (gang.status.phase, gang.status.restarts) == ("Failed", 1)
    assert [failure.attempt for failure in gang.status.failures] == [0, 1]


def test_a_fatal_exit_code_wins_over_an_earlier_error_but_not_over_an_eviction():
    for disruption, phase in [(None, "Failed"), (EVICTED, "Restarting")]:
        gang = Gang(restart={"fatalExitCodes": [42]})
        gang.fail(0, ago=1)
        gang.fail(1, "exit code 42", reason=wire.EXIT_CODE, code=42)
        gang.pod(2, disruption=disruption)
        gang.settle()
        assert gang.status.phase == phase


def test_a_host_that_finished_early_is_blamed_for_the_errors_of_its_peers():
    gang = Gang()
    gang.report(2, state=wire.IDLE, succeeded=True)
    assert gang.decide().phase == "Running"
    gang.fail(0, PEER_ERROR)
    failure = gang.settle()
    assert (failure.reason, failure.slice, failure.host) == ("ExitedEarly", 1, 0)


def test_a_finished_job_is_final_and_frees_every_chip():
    gang = Gang()
    gang.report(0, 1, 2, 3, state=wire.IDLE, succeeded=True)
    status = gang.decide()
    assert [c.type for c in status.conditions if c.status == "True"] == ["Complete", "Finished"]
    assert (gang.actions.order.action, gang.actions.touch_pods) == (wire.EXIT, False)
    gang.pod(0, running=False, finished=True)
    gang.pod(1, disruption=EVICTED)
    del gang.hosts[1, 1]
    assert gang.decide(after=11) == status
    assert (gang.numbers(gang.actions.expire), gang.actions.create) == ([1, 2], ())


def test_an_error_that_speaks_of_preemption_is_still_the_workloads():
    gang = Gang()
    gang.fail(0, "RuntimeError: preempted while saving: RESOURCE_EXHAUSTED", detail="Traceback")
    failure = gang.settle()
    assert (failure.kind, failure.reason, failure.message) == ("Workload", "Exception", "Traceback")


def test_a_spec_that_changed_unseen_stops_the_old_pods_in_good_order_and_for_nothing():
    gang = Gang()
    gang.respecify(slices=1, image="newer")
    gang.decide()
    assert (gang.actions.order.grace_seconds, gang.actions.touch_pods) == (30, False)
    gang.obey()
    gang.decide()
    assert (len(gang.actions.delete), gang.actions.create) == (4, ())
    gang.obey()
    gang.start()
    assert (len(gang.hosts), gang.status.restarts, gang.status.failures) == (2, 0, [])


def test_the_start_timeout_is_for_each_attempt_and_does_not_count_suspension():
    gang = Gang(startTimeoutSeconds=100)
    gang.decide(after=1000)
    del gang.hosts[0, 1]
    gang.settle()
    assert gang.decide(after=90).phase == "Restarting"
    gang.respecify(suspend=True)
    gang.decide()
    gang.respecify(suspend=False)
    gang.decide(after=1000)
    assert gang.decide(after=90).phase == "Pending"
    status = gang.decide(after=11)
    assert (status.phase, exit_code(status)) == ("Failed", 3)
    assert status.message.startswith("attempt 1 did not start within 100 s: ")


def test_the_deadline_counts_from_the_last_resume():
    gang = Gang(activeDeadlineSeconds=100)
    gang.decide(after=90)
    gang.respecify(suspend=True)
    for _ in range(2):
        gang.decide()
        gang.obey()
    gang.respecify(suspend=False)
    gang.start()
    assert gang.decide(after=90).reason == "Running"
    assert gang.decide(after=11).reason == "Stopping"
    gang.obey()
    assert (gang.decide().reason, gang.status.attempt) == ("DeadlineExceeded", 1)


def test_status_stays_small_however_much_fails():
    gang = Gang(hosts=500, restart={"maxRestarts": 99})
    for attempt in range(8):
        gang.step(attempt)
        for host in range(500):
            gang.fail(host, "x" * wire.MAX_LINE, detail="y" * wire.MAX_DETAIL)
        gang.settle()
        gang.start()
    assert [failure.attempt for failure in gang.status.failures] == [3, 4, 5, 6, 7]
    assert len(gang.status.model_dump_json()) < 30_000


def test_many_jobs_are_each_looked_at_less_often_but_not_one_that_is_recovering():
    gang = Gang()
    assert [look_seconds(gang.status, 4, jobs) for jobs in (1, 50, 200, 5000)] == [1, 1, 4, 10]
    gang.fail(0)
    assert look_seconds(gang.decide(), 4, 5000) == 1
