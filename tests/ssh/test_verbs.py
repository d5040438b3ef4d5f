"""The commands that look at a job or steer it do what they do on a cluster."""

import json

import pytest

from tests.ssh.user import script


@pytest.mark.slow
def test_a_running_job_can_be_looked_at_by_name_and_is_not_disturbed(user):
    job = user.run()
    user.sees_attempt(0)
    user.mark("crash.0.1")
    user.sees_attempt(1)
    user.until(lambda: user.status()["phase"] == "Running")

    shown = user.do("status", "job").output
    assert "2 hosts are running attempt 1" in shown
    assert "host job-0-1 on node vm1 failed" in shown
    (listed,) = user.do("list", "--ssh", "vm0,vm1", "--json").json["items"]
    assert (listed["metadata"]["name"], listed["status"]["restarts"]) == ("job", 1)

    lines = user.do("logs", "job", "--host", "1", "--attempt", "1", "--json").output.splitlines()
    lines = [json.loads(line) for line in lines]
    assert {tuple(line["hosts"]) for line in lines} == {("job-0-1",)}
    assert [line["text"] for line in lines if "begins" in line["text"]] == [
        "host 1 begins attempt 1"
    ]

    word = 'it\'s "$HOME"\n`id`'
    (group,) = user.do("exec", "job", "--json", "--", "printf", "%s", word).json
    assert (group["hosts"], group["stdout"]) == (["job-0-0", "job-0-1"], word)
    groups = user.do("exec", "job", "--json", "--", "sh", "-c", "hostname; exit 5", code=1).json
    assert [(g["stdout"], g["exitCode"]) for g in groups] == [("vm0\n", 5), ("vm1\n", 5)]

    groups = user.do("stacks", "job", "--json").json
    assert sorted(host for group in groups for host in group["hosts"]) == ["job-0-0", "job-0-1"]
    assert all("<module>" in str(group["mainThreads"]) for group in groups)

    user.mark("end")
    assert job.ends(0).status["attempt"] == 1


def test_a_job_is_found_from_another_laptop_by_its_hosts_and_deleted_from_there(user):
    user.run(command=script("say('result', 6 * 7)")).ends(0)
    elsewhere = user.elsewhere()
    assert "vm0,vm1" in user.do("status", "job", "--ssh", "vm0", code=2, env=elsewhere).log
    hosts = "--ssh", "vm0,vm1"
    assert "Succeeded" in user.do("list", *hosts, env=elsewhere).output
    assert "job-0-[0-1]" in user.do("logs", "job", *hosts, env=elsewhere).output
    user.do("delete", "job", *hosts, env=elsewhere)
    assert not any(list(host.home.glob(".spmdjob/jobs/*")) for host in user.hosts)
    user.do("wait", "job", code=2)
    assert "no job job among those run over ssh" in user.do("wait", "job", code=2).log


@pytest.mark.slow
def test_suspend_lets_the_hosts_save_and_resume_leaves_a_controller_that_restarts_the_job(user):
    user.run("--detach").ends(0)
    user.sees_attempt(0)
    assert user.do("suspend", "job", "--json").status["phase"] == "Suspended"
    assert "Suspended" in user.do("list").output
    assert user.marked("saved.*") == ["saved.0.0", "saved.0.1"]
    user.sees_nothing_running()

    user.do("resume", "job")
    user.sees_attempt(1)
    user.mark("crash.1.0")
    user.sees_attempt(2)
    user.mark("end")
    user.sees_nothing_running()
    status = user.do("wait", "job", "--json").status
    assert (status["phase"], status["restarts"]) == ("Succeeded", 1)


def test_delete_ends_a_running_job_and_whoever_waits_for_it(user):
    job = user.run()
    user.sees_attempt(0)
    user.do("delete", "job")
    job.ends(130)
    user.sees_nothing_running()
    assert not any(list(host.home.glob(".spmdjob/jobs/*")) for host in user.hosts)
    assert user.do("list", "--ssh", "vm0,vm1", "--json").json["items"] == []
