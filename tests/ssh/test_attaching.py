"""Training does not depend on the laptop, and whichever command is attached takes the decisions."""

import os
import signal

import pytest

from tests.ssh.user import LEAVES_AN_ORPHAN, brief, trainer


def kill(command):
    os.killpg(command.process.pid, signal.SIGKILL)
    command.process.wait()


def press_ctrl_c(command):
    """A terminal signals the whole group, and so any ssh that is in it."""
    os.killpg(command.process.pid, signal.SIGINT)


def test_training_outlives_a_killed_controller_and_a_restart_waits_for_the_next(user):
    job = user.run()
    user.sees_attempt(0)
    kill(job)
    user.until(lambda: not any(host.connections() for host in user.hosts))
    user.sees_steps()
    user.mark("crash.0.1")
    user.sees_no_script_on(user.hosts[1])
    assert not user.marked("up.1.*")
    user.until(lambda: user.status()["phase"] == "Restarting")
    assert "no command controls it" in user.status()["message"]
    assert "a bad row" in user.do("logs", "job", "--culprit").output

    waiter = user.start("wait", "job", "--ssh", "vm0,vm1", "--json", env=user.elsewhere())
    user.sees_attempt(1)
    user.mark("end")
    (failure,) = waiter.ends(0).status["failures"]
    assert brief(failure) == ("Workload", "Exception", "vm1")
    user.sees_nothing_running()


def test_a_job_that_ends_with_no_controller_leaves_no_process_and_keeps_its_verdict(user):
    job = user.run(command=trainer(LEAVES_AN_ORPHAN))
    user.sees_attempt(0)
    kill(job)
    user.mark("end")
    user.sees_nothing_running()
    user.hosts[1].reboot()
    waiter = user.do("wait", "job", "--json")
    assert (waiter.status["phase"], waiter.status["attempt"]) == ("Succeeded", 0)
    assert "host 1 is done" in waiter.log


def test_a_dropped_connection_restarts_nothing_and_no_line_is_lost_or_repeated(user):
    job = user.run()
    job.prints("host 1 begins")
    for host in reversed(user.hosts):
        dropped = host.connections()
        host.drop_connections()
        user.until(lambda host=host, dropped=dropped: host.connections() not in ([], dropped))
        user.sees_steps(2)
    user.mark("end")
    assert (job.ends(0).status["attempt"], job.status["failures"]) == (0, [])
    for host in range(2):
        made = (user.marks / f"steps.{host}").stat().st_size
        own = [line for line in job.log.splitlines() if f"job-0-{host}" in line or "[0-1]" in line]
        assert [int(line.split()[-1]) for line in own if " step " in line] == [*range(1, made + 1)]


@pytest.mark.slow
def test_of_several_attached_commands_one_decides_and_another_takes_over_when_it_dies(user):
    job = user.run()
    user.sees_attempt(0)
    follower = user.start("logs", "job", "--follow")
    watcher = user.start("status", "job", "--watch")
    follower.prints("host 1 begins attempt 0")
    watcher.prints("Running")
    user.mark("crash.0.0")
    user.sees_attempt(1)
    kill(job)
    user.mark("crash.1.1")
    user.sees_attempt(2)
    user.mark("end")
    assert follower.ends(0).output.count("host 1 begins") == 3
    assert "Succeeded" in watcher.ends(0).output
    assert [failure["node"] for failure in user.status()["failures"]] == ["vm0", "vm1"]


@pytest.mark.parametrize(
    "stop", [press_ctrl_c, lambda job: job.process.terminate()], ids=["int", "term"]
)
def test_an_interrupted_run_lets_the_hosts_save_and_leaves_nothing_running(user, stop):
    job = user.run()
    user.sees_attempt(0)
    stop(job)
    assert (job.ends(130).status["phase"], job.status["restarts"]) == ("Suspended", 0)
    assert user.marked("saved.*") == ["saved.0.0", "saved.0.1"]
    user.sees_nothing_running()


def test_a_second_ctrl_c_kills_hosts_that_would_take_an_hour_to_save(user):
    slow = trainer("signal.signal(signal.SIGTERM, lambda *_: touch(f'asked.{host}'))")
    job = user.run(command=slow, template={"spec": {"terminationGracePeriodSeconds": 3600}})
    user.sees_attempt(0)
    press_ctrl_c(job)
    user.until(lambda: len(user.marked("asked.*")) == 2)
    user.sees_steps(2)
    press_ctrl_c(job)
    job.ends(130)
    user.sees_nothing_running()


def test_closing_the_terminal_leaves_a_controller_in_the_background(user):
    job = user.run()
    user.sees_attempt(0)
    os.killpg(job.process.pid, signal.SIGHUP)
    job.process.wait()
    user.mark("crash.0.1")
    user.sees_attempt(1)
    user.mark("end")
    user.sees_nothing_running()


def test_detach_leaves_a_controller_until_the_job_ends_and_interrupting_wait_stops_nothing(user):
    user.run("--detach").ends(0)
    user.mark("crash.0.1")
    user.sees_attempt(1)
    waiter = user.start("wait", "job")
    waiter.prints("host 1 begins attempt 1")
    press_ctrl_c(waiter)
    waiter.ends(130)
    user.mark("end")
    user.sees_nothing_running()
    assert not user.marked("saved.*")
    assert user.status()["phase"] == "Succeeded"


@pytest.mark.slow
def test_closing_the_terminal_while_no_host_answers_still_leaves_a_controller(user):
    job = user.run()
    user.sees_attempt(0)
    user.rig.laptop.configure("vm0 vm1", Port=2)
    for host in user.hosts:
        host.drop_connections()
    job.prints("no host answers")
    os.killpg(job.process.pid, signal.SIGHUP)
    job.ends(128 + signal.SIGHUP)
    user.rig.laptop.configure("vm0 vm1", Port=22)
    user.mark("crash.0.1")
    user.sees_attempt(1)
    user.mark("end")
    user.sees_nothing_running()
