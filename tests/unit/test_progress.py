"""Stalls, stragglers and goodput."""

import pytest

from spmd_supervisor.protocol import wire
from tests.unit.rig import Rig

EVERY = (0, 1, 2, 3)
LONG = {"running_seconds": 5000}
OUTPUT_ONLY = {"source": wire.OUTPUT, "advanced": False}


def stack(function, path="train.py"):
    helper = 'Thread 0x2 (most recent call first):\n  File "q.py", line 9 in get\n\n'
    frame = f'  File "{path}", line 7 in {function}\n'
    return f"{helper}Current thread 0x1 (most recent call first):\n{frame}"


def stall(rig, stacks):
    rig.step(9, quiet_seconds=1000)
    rig.decide()
    request = rig.actions.order.stacks_request
    for number, text in stacks.items():
        rig.report(number, stacks_request=request, stacks=text)
    return rig.decide(after=0 if len(stacks) == len(rig.ids) else 11)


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
    rig = Rig(progress={"timeoutSeconds": timeout})
    rig.step(5, **report)
    assert (rig.decide().condition("NoProgress") is not None) == stalled


@pytest.mark.parametrize(("printer", "others", "stalled"), [(1, 999, False), (999, 1, True)])
def test_the_one_host_that_prints_steps_speaks_for_the_job(printer, others, stalled):
    rig = Rig(progress={"timeoutSeconds": 10})
    rig.report(*EVERY, quiet_seconds=others, **LONG)
    rig.report(0, source=wire.PATTERN, step=5, advanced=True, quiet_seconds=printer)
    assert (rig.decide().condition("NoProgress") is not None) == stalled


def test_quiet_hosts_are_not_judged_while_the_one_that_may_print_is_out_of_reach():
    rig = Rig(progress={"timeoutSeconds": 10})
    rig.report(*EVERY, quiet_seconds=4000, **LONG)
    rig.host(0, report=None, connected=False)
    assert rig.decide().condition("NoProgress") is None


def test_a_step_that_other_hosts_printed_once_says_nothing_while_the_printer_is_out_of_reach():
    rig = Rig(progress={"timeoutSeconds": 10})
    rig.step(100, source=wire.PATTERN, quiet_seconds=4000, **LONG)
    rig.report(0, step=900, quiet_seconds=1)
    rig.silence(0)
    assert rig.decide().condition("NoProgress") is None


def test_by_default_a_stall_is_reported_once_with_the_odd_host_first_and_then_clears():
    rig = Rig()
    status = stall(rig, dict.fromkeys(EVERY, stack("step")) | {2: stack("read")})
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
    writes = rig.writes
    assert (rig.decide(after=500), rig.writes) == (status, writes)
    assert [event.reason for event in rig.events] == ["Started", "NoProgress"]
    rig.step(10, quiet_seconds=0)
    assert rig.decide().condition("NoProgress") is None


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
    rig = Rig(hosts=2, progress={"timeoutSeconds": 60})
    stall(rig, stacks)
    failure = rig.settle()
    assert (failure.kind, failure.host, rig.status.restarts) == ("Stall", culprit, 1)


def test_a_straggler_is_one_that_waits_more_than_the_others():
    rig = Rig()
    rig.step(5, input_wait=0.5)
    assert rig.decide().condition("Straggler") is None
    rig.report(1, input_wait=0.8)
    assert rig.decide().message == (
        "host job-0-1 waits for its input 80% of the time, and the others 50%"
    )
    writes = rig.writes
    rig.report(1, input_wait=0.65)
    assert (rig.decide(after=5).reason, rig.writes) == ("Straggler", writes)
    rig.report(1, input_wait=0.55)
    assert rig.decide().condition("Straggler") is None


def test_every_second_is_accounted_for_once():
    rig = Rig()
    rig.step(0, advanced=False)
    rig.decide(after=5)
    for after, step in [(15, 1), (100, 100)]:
        rig.step(step)
        rig.decide(after)
    rig.fail(0)
    rig.settle(after=2)
    rig.report(*EVERY, fresh=True, state=wire.RUNNING)
    for after, step in [(18, 61), (39, 100), (1, 101), (99, 200)]:
        rig.step(step)
        rig.decide(after)
    rig.report(*EVERY, succeeded=True)
    status = rig.decide(after=1)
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
    rig = Rig()
    called = stack("exists", path) + '  File "train.py", line 3 in wait\n'
    assert "each is in wait at train.py:3" in stall(rig, dict.fromkeys(EVERY, called)).message
