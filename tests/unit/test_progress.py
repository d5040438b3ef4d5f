"""Stalls, stragglers and goodput."""

import pytest

from spmd_supervisor import wire
from tests.unit.gang import Gang

EVERY = (0, 1, 2, 3)
LONG = {"running_seconds": 5000}
OUTPUT_ONLY = {"source": wire.OUTPUT, "advanced": False}


def stack(function, path="train.py"):
    helper = 'Thread 0x2 (most recent call first):\n  File "q.py", line 9 in get\n\n'
    frame = f'  File "{path}", line 7 in {function}\n'
    return f"{helper}Current thread 0x1 (most recent call first):\n{frame}"


def stall(gang, stacks):
    gang.step(9, quiet_seconds=1000)
    gang.decide()
    request = gang.actions.order.stacks_request
    for number, text in stacks.items():
        gang.report(number, stacks_request=request, stacks=text)
    return gang.decide(after=0 if len(stacks) == len(gang.ids) else 11)


@pytest.mark.parametrize(
    ("timeout", "report", "stalled"),
    [
        (None, {"quiet_seconds": 59}, False),
        (None, {"quiet_seconds": 61}, True),
        (None, {"quiet_seconds": 400, "longest_step_seconds": 45}, False),
        (10, {"quiet_seconds": 11}, True),
        (10, {"quiet_seconds": 1700, "running_seconds": 1700, "advanced": False}, False),
        (10, {"quiet_seconds": 1900, "running_seconds": 1900, "advanced": False}, True),
        (10, {"quiet_seconds": 1700, "running_seconds": 1700, **OUTPUT_ONLY}, False),
        (10, {"quiet_seconds": 11, **LONG, **OUTPUT_ONLY}, True),
        (None, {"quiet_seconds": 500, **LONG, **OUTPUT_ONLY}, False),
    ],
)
def test_a_stall_allows_for_the_first_compile_and_the_jobs_own_pace(timeout, report, stalled):
    gang = Gang(progress={"timeoutSeconds": timeout})
    gang.step(5, **report)
    assert (gang.decide().condition("NoProgress") is not None) == stalled


@pytest.mark.parametrize(("printer", "others", "stalled"), [(1, 999, False), (999, 1, True)])
def test_the_one_host_that_prints_steps_speaks_for_the_gang(printer, others, stalled):
    gang = Gang(progress={"timeoutSeconds": 10})
    gang.report(*EVERY, quiet_seconds=others, **LONG)
    gang.report(0, source=wire.PATTERN, step=5, advanced=True, quiet_seconds=printer)
    assert (gang.decide().condition("NoProgress") is not None) == stalled


def test_quiet_hosts_are_not_judged_while_the_one_that_may_print_is_out_of_reach():
    gang = Gang(progress={"timeoutSeconds": 10})
    gang.report(*EVERY, quiet_seconds=4000, **LONG)
    gang.host(0, report=None, connected=False)
    assert gang.decide().condition("NoProgress") is None


def test_a_step_that_other_hosts_printed_once_says_nothing_while_the_printer_is_out_of_reach():
    gang = Gang(progress={"timeoutSeconds": 10})
    gang.step(100, source=wire.PATTERN, quiet_seconds=4000, **LONG)
    gang.report(0, step=900, quiet_seconds=1)
    gang.silence(0)
    assert gang.decide().condition("NoProgress") is None


def test_by_default_a_stall_is_reported_once_with_the_odd_host_first_and_then_clears():
    gang = Gang()
    status = stall(gang, dict.fromkeys(EVERY, stack("step")) | {2: stack("read")})
    assert status.phase == "Running"
    assert status.message == (
        "host job-1-0 on node node-1-0 stalled at step 9: no progress for 1000 s; "
        "it is in read at train.py:7, unlike the others"
    )
    assert status.condition("NoProgress").message.split("\n\n")[1:] == [
        f'{hosts}:\n  File "train.py", line 7 in {function}\n'
        '  Another thread:\n  File "q.py", line 9 in get'
        for hosts, function in [("job-1-0", "read"), ("job-0-0, job-0-1 and job-1-1", "step")]
    ]
    writes = gang.writes
    assert (gang.decide(after=500), gang.writes) == (status, writes)
    assert [event.reason for event in gang.events] == ["Started", "NoProgress"]
    gang.step(10, quiet_seconds=0)
    assert gang.decide().condition("NoProgress") is None


@pytest.mark.parametrize(
    ("stacks", "culprit"),
    [
        ({0: stack("step"), 1: stack("step")}, None),
        ({0: stack("a"), 1: stack("b")}, None),
        ({0: stack("_value", "/lib/jax/array.py"), 1: stack("read")}, 1),
        ({1: stack("step")}, 0),
    ],
    ids=["alike", "neither stands out", "one waits in the framework", "one does not answer"],
)
def test_of_two_hosts_one_is_blamed_only_with_reason(stacks, culprit):
    gang = Gang(hosts=2, progress={"timeoutSeconds": 60})
    stall(gang, stacks)
    failure = gang.settle()
    assert (failure.kind, failure.host, gang.status.restarts) == ("Stall", culprit, 1)


def test_a_straggler_is_one_that_waits_more_than_the_others():
    gang = Gang()
    gang.step(5, input_wait=0.5)
    assert gang.decide().condition("Straggler") is None
    gang.report(1, input_wait=0.8)
    assert gang.decide().message == (
        "host job-0-1 waits for its input 80% of the time, and the others 50%"
    )
    writes = gang.writes
    gang.report(1, input_wait=0.65)
    assert (gang.decide(after=5).reason, gang.writes) == ("Straggler", writes)
    gang.report(1, input_wait=0.55)
    assert gang.decide().condition("Straggler") is None


def test_every_second_is_accounted_for_once():
    gang = Gang()
    gang.step(0, advanced=False)
    gang.decide(after=5)
    for after, step in [(15, 1), (100, 100)]:
        gang.step(step)
        gang.decide(after)
    gang.fail(0)
    gang.settle(after=2)
    gang.report(*EVERY, fresh=True, state=wire.RUNNING)
    for after, step in [(18, 61), (39, 100), (1, 101), (99, 200)]:
        gang.step(step)
        gang.decide(after)
    gang.report(*EVERY, succeeded=True)
    status = gang.decide(after=1)
    spent = status.time_spent.model_dump(exclude={"activity", "until"})
    assert spent == {
        "queued": 1,
        "starting": 20,
        "training": 200,
        "stalled": 0,
        "restarting": 20,
        "redoing": 40,
    }
    assert (status.step, status.goodput) == (200, round(200 / 280, 3))


@pytest.mark.parametrize("path", ["<frozen genericpath>", "/usr/lib/python3.11/queue.py"])
def test_a_host_inside_pythons_own_code_is_placed_at_the_users_line(path):
    gang = Gang()
    called = stack("exists", path) + '  File "train.py", line 3 in wait\n'
    assert "each is in wait at train.py:3" in stall(gang, dict.fromkeys(EVERY, called)).message
