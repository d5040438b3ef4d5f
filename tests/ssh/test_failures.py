"""A script's failures are found, explained and paid for as on a cluster."""

import os
import signal

import pytest

from tests.ssh.user import LEAVES_AN_ORPHAN, STEPS, brief, script, scripts, trainer


def sleepers(host):
    return {process.pid for process in host.processes() if process.command == "sleep 10000"}


def test_the_host_that_failed_first_is_named_with_its_machine_and_costs_one_restart(make_user):
    user = make_user(3)
    command = script("""
        say("step", attempt)
        touch(f"up.{attempt}.{host}")
        if attempt == 0:
            until(*(f"up.0.{other}" for other in range(3)))
            if host == 1:
                import atexit
                atexit.register(lambda: (touch("raised"), forever()))
                raise ValueError("record 4711 has no label")
            until("raised")
            raise RuntimeError("Gloo all-reduce failed: Connection closed by peer")
    """)
    job = user.run(command=command).ends(0)
    assert (job.status["attempt"], job.status["restarts"]) == (1, 1)
    (failure,) = job.status["failures"]
    assert (*brief(failure), failure["host"]) == ("Workload", "Exception", "vm1", 1)
    assert failure["summary"] == "ValueError: record 4711 has no label"
    assert "host job-0-1 on node vm1 failed" in job.log
    culprit = user.do("logs", "job", "--culprit").output
    assert "record 4711" in culprit
    assert "Gloo" not in culprit
    assert "step 1" not in culprit


@pytest.mark.slow
def test_a_stall_shows_the_stack_of_the_odd_host_first_and_restarts_the_job(make_user):
    user = make_user(3)
    command = script("""
        def read_batch(): time.sleep(600)
        def all_reduce(): time.sleep(600)
        say("step 1"); say("step 2")
        if attempt == 0: read_batch() if host == 1 else all_reduce()
    """)
    # From a file, whose path is in every stack.
    (user.folder / "code").mkdir()
    (user.folder / "code/train.py").write_text(command[-1])
    spec = {"command": ["python3", "train.py"], "progress": STEPS | {"timeoutSeconds": 2}}
    status = user.run("--code", "code", **spec).ends(0).status
    failure = status["failures"][0]
    assert brief(failure) == ("Stall", "Stalled", "vm1")
    odd, others = failure["message"].split("\n\njob-0-0 and job-0-2:\n")
    assert "in read_batch" in odd
    assert "in all_reduce" in others


def test_a_script_that_always_fails_exits_1_after_its_restarts_and_leaves_no_orphan(user):
    command = script(LEAVES_AN_ORPHAN + "host or forever(); raise OSError('no such bucket')")
    status = user.run(command=command, restart={"maxRestarts": 1}).ends(1).status
    assert (status["reason"], status["restarts"]) == ("MaxRestartsReached", 1)
    user.sees_nothing_running()
    assert "no such bucket" in user.do("wait", "job", code=1).log


def test_a_fatal_exit_code_ends_the_job_at_once(user):
    command = script("host or forever(); sys.exit(42)")
    status = user.run(command=command, restart={"fatalExitCodes": [42]}).ends(1).status
    assert (status["attempt"], status["reason"]) == (0, "FatalExitCode")
    user.sees_nothing_running()


def test_a_killed_supervisor_leaves_no_orphan_and_a_bystander_of_the_same_name_lives(user):
    vm1 = user.hosts[1]
    bystanders = [
        vm1.start("sleep", "10000"),
        vm1.start("python3", "-c", "__import__('signal').pause()"),
    ]
    tells = "open(f'supervisor.{host}', 'w').write(os.environ['SPMD_SUPERVISOR_PID'])"
    job = user.run(command=trainer(LEAVES_AN_ORPHAN + tells))
    user.sees_attempt(0)
    (orphan,) = user.until(lambda: sleepers(vm1) - {bystanders[0].pid})
    supervisor = int((user.marks / "supervisor.1").read_text())
    before = scripts(vm1)
    (pid,) = (p.pid for p in vm1.processes() if vm1.own_pid(p.pid) == supervisor)
    os.kill(pid, signal.SIGKILL)

    user.sees_attempt(1)
    assert before
    assert not {orphan, *before} & {process.pid for process in vm1.processes()}
    user.mark("end")
    (failure,) = job.ends(0).status["failures"]
    assert failure["node"] == "vm1"
    user.until(lambda: {p.pid for p in vm1.processes()} == {b.pid for b in bystanders})
