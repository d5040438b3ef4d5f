"""Hosts that reboot, stay away or run out of disk cost the job none of its restarts."""

import os
import shutil
import signal

from tests.ssh.user import brief, trainer

NO_RESTARTS = {"maxRestarts": 0}


def test_a_host_that_reboots_rejoins_when_it_answers_uncharged(user):
    job = user.run(restart=NO_RESTARTS)
    user.sees_attempt(0)
    job.prints("host 0 begins")
    user.hosts[0].reboot()
    user.sees_attempt(1)
    user.mark("end")
    (failure,) = job.ends(0).status["failures"]
    assert (brief(failure), job.status["restarts"]) == (("Infrastructure", "NodeLost", "vm0"), 0)
    assert "host 0 begins attempt 0" in user.do("logs", "job", "--attempt", "0").output
    user.sees_nothing_running()


def test_a_failure_that_follows_from_a_hosts_going_off_is_not_charged_once_that_is_known(user):
    job = user.run()
    user.sees_attempt(0)
    user.hosts[1].power_off()
    user.mark("crash.0.0")
    user.sees_no_script_on(user.hosts[0])
    user.hosts[1].boot()
    user.mark("end")
    (failure,) = job.ends(0).status["failures"]
    assert (brief(failure), job.status["restarts"]) == (("Infrastructure", "NodeLost", "vm1"), 0)


def test_a_job_goes_on_from_its_hosts_disks_after_the_laptop_and_all_of_them_were_off(user):
    job = user.run(restart=NO_RESTARTS)
    user.sees_attempt(0)
    os.killpg(job.process.pid, signal.SIGKILL)
    for host in user.hosts:
        host.reboot()
    user.mark("end")
    status = user.do("wait", "job", "--json").status
    assert (status["attempt"], status["restarts"]) == (1, 0)
    assert status["failures"][0]["reason"] == "NodeLost"


def test_disks_that_fill_stop_neither_training_nor_its_verdict(user):
    job = user.run(
        command=trainer("touch(f'up.0.{host}'); until('full'); say('many words ' * 9999)")
    )
    user.sees_attempt(0)
    for host in user.hosts:
        host.fill_disk()
    user.mark("full")
    user.sees_steps()
    user.mark("end")
    assert (job.ends(0).status["attempt"], job.status["failures"]) == (0, [])
    user.sees_nothing_running()
    assert user.status()["phase"] == "Succeeded"


def test_a_restart_waits_for_room_on_a_full_disk_and_names_the_host(user):
    job = user.run()
    user.sees_attempt(0)
    user.hosts[1].fill_disk()
    user.mark("crash.0.0")
    job.prints("disk")
    assert any("disk" in line and "vm1" in line for line in job.log.splitlines()), job.log
    assert not user.marked("up.1.*")
    user.hosts[1].free_disk()
    user.mark("end")
    assert job.ends(0).status["restarts"] == 1


def test_a_job_whose_first_attempt_cannot_start_in_time_exits_4(user):
    user.run("--detach", suspend=True, startTimeoutSeconds=1).ends(0)
    user.hosts[1].fill_disk()
    assert "disk of vm1 is full" in user.do("resume", "job", code=3).log
    user.do("wait", "job", code=4)
    user.sees_nothing_running()


def test_a_machine_that_comes_back_without_its_files_is_named_with_the_fix(user):
    job, vm1 = user.run(), user.hosts[1]
    user.sees_attempt(0)
    vm1.power_off()
    shutil.rmtree(vm1.home / ".spmdjob")
    vm1.boot()
    job.prints("vm1 no longer has the job's files; run it again with --replace")
    assert [brief(one) for one in user.status()["failures"]] == [
        ("Infrastructure", "NodeLost", "vm1")
    ]
    user.mark("end")
    user.run("--replace").ends(0)
    job.ends(130)
