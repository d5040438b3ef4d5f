"""The machines that are named may not be the job's, and not all of the job's may answer."""

import os
import signal
import time

import pytest

from spmdjob.api.status import parse_time
from tests.ssh.user import script

pytestmark = pytest.mark.slow


def test_a_misnamed_machine_is_refused_and_replacing_ends_the_job_on_all_that_it_had(make_user):
    user = make_user(3)
    old = user.run(on="vm0,vm1", hosts=2)
    user.sees_attempt(0, hosts=2)
    for names in ("vm0,vm2", "vm1,vm0", "vm0"):
        assert "was run on vm0,vm1" in user.do("wait", "job", "--ssh", names, code=2).log
    assert (user.status()["attempt"], user.marked("saved.*")) == (0, [])

    user.run("--replace", on="vm2,vm0", hosts=2, command=script("pass")).ends(0)
    old.ends(130)
    assert user.marked("saved.*") == ["saved.0.0", "saved.0.1"]
    user.do("delete", "job")
    user.sees_nothing_running()
    assert not any(list(host.home.glob(".spmdjob/jobs/*")) for host in user.hosts)


def test_a_controller_that_was_outbid_on_one_host_finishes_what_the_other_began(user):
    job = user.run(template={"spec": {"terminationGracePeriodSeconds": 1}})
    user.sees_attempt(0)
    # New logins fail, and the one that is open lives.
    user.rig.laptop.configure("vm1", Port=2)
    user.do("suspend", "job", "--no-wait", code=3)
    # The process that took over cannot reach it either.
    for process in user.rig.laptop.processes():
        if "spmdjob.ssh" in process.command:
            os.kill(process.pid, signal.SIGKILL)
    user.sees_no_script_on(user.hosts[1])
    job.process.send_signal(signal.SIGINT)
    assert job.ends(130).status["phase"] == "Suspended"


def test_the_wait_for_hosts_begins_again_with_a_new_controller(user):
    job = user.run(startTimeoutSeconds=600)
    user.sees_attempt(0)
    user.hosts[1].fill_disk()
    user.mark("crash.0.1")
    job.prints("disk of vm1 is full")
    job.process.kill()
    before = user.status()["recovery"]["waitingSince"]
    user.until(lambda: time.time() > parse_time(before) + 1)
    user.start("wait", "job")
    user.until(lambda: user.status()["recovery"]["waitingSince"] > before)
