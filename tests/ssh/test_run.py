"""Starting a job: where it runs, what it is given, and how the command exits."""

import json
import sys

import pytest

from tests.gcloud import Gcloud
from tests.jobs import env
from tests.ssh.user import script
from tests.sshhosts.host import HOME

AWKWARD = [
    "two words",
    "it's",
    'a "quote"',
    "line\nbreak\n",
    "$HOME ${PATH} `id` $(id)",
    "; exit 7 #",
    "back\\slash\\",
    "* ~ %h !!",
    "",
    "-oProxyCommand=false",
    "naïve 日本語",
]
TELLS = script("""
    import importlib.util, json, socket
    facts = dict(machine=socket.gethostname(), work=work, python=sys.executable)
    facts.update(arguments=sys.argv[1:], env=dict(os.environ))
    facts.update(has_numpy=bool(importlib.util.find_spec("numpy")))
    with open(f"facts.{host}", "w") as file: json.dump(facts, file)
    say("hello from", host)
""")


def facts(user):
    return [json.loads((user.marks / name).read_text()) for name in user.marked("facts.*")]


def test_arguments_and_variables_arrive_as_typed_on_bare_hosts_that_print_banners(user):
    for host in user.hosts:
        host.add_banner()
    words = [*AWKWARD, "$$(SPMD_JOB) costs $$5", "host $(SPMD_PROCESS_ID)"]
    variables = {f"V{index}": word for index, word in enumerate(words)}
    job = user.run(command=[*TELLS, *words], env=env(**variables)).ends(0)
    assert job.status["phase"] == "Succeeded"
    assert len(facts(user)) == 2
    for index, told in enumerate(facts(user)):
        expected = [*AWKWARD, "$(SPMD_JOB) costs $5", f"host {index}"]
        assert told["arguments"] == expected
        assert [told["env"][name] for name in variables] == expected
        assert (told["machine"], told["work"], told["has_numpy"]) == (f"vm{index}", HOME, False)
        assert told["env"]["SPMD_COORDINATOR"].startswith(f"{user.hosts[0].address}:860")
        assert f"hello from {index}" in job.log
    assert "Welcome" not in job.log
    user.sees_nothing_running()


def test_a_files_hosts_fill_the_slices_in_order_through_a_jump_host_with_their_own_python(
    make_user,
):
    user = make_user(4)
    user.rig.put_behind_jump_host(user.hosts[3], user.hosts[0])
    for host in user.hosts:
        host.run("sh", "-c", "mkdir -p 'my env/bin'; ln -s /usr/bin/python3 'my env/bin'")
    (user.folder / "hosts.txt").write_text("# First slice\nvm2\ntrainer@vm3\n\nvm1  # spot\nvm0\n")
    flags = "--python", "my env/bin/python3"
    user.run(*flags, on="hosts.txt", slices=2, hosts=2, command=TELLS).ends(0)
    places = [
        (f["machine"], f["env"]["SPMD_SLICE_ID"], f["env"]["SPMD_HOST_ID"]) for f in facts(user)
    ]
    assert places == [("vm2", "0", "0"), ("vm3", "0", "1"), ("vm1", "1", "0"), ("vm0", "1", "1")]
    assert {told["python"] for told in facts(user)} == {f"{HOME}/my env/bin/python3"}


def test_a_tpu_vms_workers_come_from_gcloud_and_are_told_of_each_other(user, tmp_path):
    gcloud = Gcloud(tmp_path / "gcloud")
    gcloud.add("pod", [(host.address, host.laptop_address) for host in user.hosts], "v4-16")
    for host in user.hosts:
        host.add_accelerator()
    job = user.write_job(accelerator="v4-16", command=TELLS)
    spmdjob = [f"PATH={gcloud.path('ssh')}", sys.executable, "-m", "spmdjob"]
    user.start(*spmdjob, "run", job, "--tpu-vm", "pod", program="env").ends(0)
    assert [told["env"]["TPU_WORKER_ID"] for told in facts(user)] == ["0", "1"]
    workers = ",".join(host.address for host in user.hosts)
    assert {told["env"]["TPU_WORKER_HOSTNAMES"] for told in facts(user)} == {workers}
    assert "hello from 1" in user.start(*spmdjob, "logs", "job", program="env").ends(0).output


def test_one_connection_carries_everything_with_no_port_open_and_no_variable_on_show(user):
    job = user.run(env=env(TOKEN="hunter2"))
    user.sees_attempt(0)
    job.prints("host 1 begins")
    for host in user.hosts:
        assert len(host.connections()) == 1
        assert host.logins() == 1
        listening = host.run("ss", "--listening", "--tcp", "--numeric", "--no-header").stdout
        assert [line.split()[3] for line in listening.splitlines()] == ["0.0.0.0:22"]
    for computer in (user.rig.laptop, *user.hosts):
        commands = " ".join(process.command for process in computer.processes())
        assert "hunter2" not in commands
        assert "StrictHostKeyChecking" not in commands
    user.mark("end")
    job.ends(0)


def test_the_wrong_number_of_machines_is_refused(user):
    refusal = user.run(hosts=3).ends(2).log
    assert "3 hosts" in refusal
    assert "2 machines" in refusal
    assert not any(list(host.home.glob(".spmdjob/jobs/*")) for host in user.hosts)


def test_a_name_that_is_taken_needs_replace_which_ends_the_job_that_has_it(user):
    first = user.run()
    user.sees_attempt(0)
    assert "--replace" in user.run(command=TELLS).ends(2).log
    user.sees_steps(2)
    assert not facts(user)
    user.run("--replace", command=TELLS).ends(0)
    first.ends(130)
    assert len(facts(user)) == 2
    user.sees_nothing_running()
    assert "--replace" in user.run(command=TELLS).ends(2).log


@pytest.mark.slow
def test_a_timeout_suspends_the_job_and_a_deadline_fails_it_and_both_exit_124(user):
    assert user.run("--timeout", "3s").ends(124).status["phase"] == "Suspended"
    user.sees_nothing_running()
    status = user.run("--replace", activeDeadlineSeconds=1).ends(124).status
    assert (status["phase"], status["reason"]) == ("Failed", "DeadlineExceeded")
    user.sees_nothing_running()
