"""`--tpu-vm`, against a stand-in for gcloud. The real `ssh -G` says what the options come to."""

import os
import pwd
import shlex
import shutil
import subprocess
import sys

import pytest

from spmdjob.errors import ClusterError, Invalid
from spmdjob.ssh.naming import tpu_vms
from spmdjob.ssh.naming.machine import Machine
from spmdjob.ssh.naming.tpu_vms import describe
from tests.gcloud import LOGGED_OUT, PROJECT, ZONE, Gcloud

ONE = [("10.0.0.2", "192.0.2.2")]
TWO = [("10.0.0.9", "192.0.2.9"), ("10.0.0.3", "192.0.2.3")]
WHERE = f"--zone={ZONE} --project={PROJECT}"
OS_LOGIN = {"enable-oslogin": "TRUE"}
ACCOUNTS = [{"username": "other"}, {"username": "ada_example_com", "primary": True}]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Its name has what ssh's options could take for two paths, or for a token."""
    (folder := tmp_path / "Ada 100%" / ".ssh").mkdir(parents=True)
    (folder / "config").touch()
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.setenv("LOGNAME", "ada")
    return folder.parent


@pytest.fixture(autouse=True)
def gcloud(tmp_path, home, monkeypatch):
    gcloud = Gcloud(tmp_path / "gcloud")
    # ssh finds its configuration without looking at HOME.
    ssh = shlex.join([shutil.which("ssh"), "-F", str(home / ".ssh/config")])
    (gcloud.bin / "ssh").write_text(f'#!/bin/sh\nexec {ssh} "$@"\n')
    (gcloud.bin / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", gcloud.path())
    return gcloud


def settings(machine, keyword):
    command = ["ssh", "-G", *machine.options, "--", machine.destination]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{keyword} ")]


def refusal(kind, *names):
    with pytest.raises(kind) as caught:
        describe(names)
    return str(caught.value)


def test_workers_come_slice_by_slice_in_the_clouds_order(gcloud):
    gcloud.add("a", ONE, "v4-8")
    gcloud.add("b", TWO, "v4-16")
    assert describe(["b", "a"]) == [
        Machine(
            name,
            f"ada@{addresses[1]}",
            known_addresses=addresses,
            tpu_vm=vm,
            accelerator=accelerator,
            login=f"gcloud compute tpus tpu-vm ssh {vm} {WHERE} --worker={worker}",
        )
        for name, vm, accelerator, worker, addresses in [
            ("b-w-0", "b", "v4-16", 0, TWO[0]),
            ("b-w-1", "b", "v4-16", 1, TWO[1]),
            ("a", "a", "v4-8", 0, ONE[0]),
        ]
    ]
    assert describe(["b, a"]) == describe(["b", "a"])


@pytest.mark.parametrize("access", [{}, {"accessConfig": {}}, {"accessConfig": {"externalIp": ""}}])
def test_a_worker_without_an_external_address_is_reached_on_its_internal_one(gcloud, access):
    gcloud.add("vm", [], networkEndpoints=[{"ipAddress": "10.0.0.2", **access}])
    [machine] = describe(["vm"])
    assert (machine.destination, machine.known_addresses) == ("ada@10.0.0.2", ("10.0.0.2",))


def test_a_worker_on_two_networks_is_one_machine(gcloud):
    endpoints = [TWO[0], ("10.1.0.9", None), TWO[1], ("10.1.0.3", None)]
    gcloud.add("vm", endpoints, networkConfigs=[{"network": "a"}, {"network": "b"}])
    assert [machine.known_addresses for machine in describe(["vm"])] == TWO


def test_vms_of_one_name_in_several_zones_and_projects_are_told_apart(gcloud):
    gcloud.add("vm", ONE)
    gcloud.add("vm", TWO[:1], zone="us-east1-d")
    far = gcloud.add("vm", TWO[1:], zone="us-east1-d", project="example.com:far")
    machines = describe(["vm", "us-east1-d/vm", far["name"]])
    labels = [f"{ZONE}/vm", f"{PROJECT}/us-east1-d/vm", "example.com:far/us-east1-d/vm"]
    assert [m.name for m in machines] == [m.tpu_vm for m in machines] == labels
    assert [m.known_addresses for m in machines] == ONE + TWO
    assert "vm --zone=us-east1-d --project=example.com:far " in machines[2].login


def test_all_vms_are_asked_for_at_once_and_their_project_once(gcloud):
    for name in "abcd":
        gcloud.add(name, ONE)
    gcloud.set(together=4)
    assert len(describe(list("abcd"))) == 4
    assert len(gcloud.calls) == 5


def test_gclouds_key_is_offered_beside_the_users_own(gcloud, home):
    gcloud.add("vm", ONE)
    (home / ".ssh/id_ed25519").touch()
    assert describe(["vm"])[0].options == ()
    (key := home / ".ssh/google_compute_engine").touch()
    escaped = str(key).replace("%", "%%")
    assert settings(describe(["vm"])[0], "identityfile") == [escaped, "~/.ssh/id_ed25519"]
    (home / ".ssh/config").write_text("IdentityFile /keys/%h\n")
    assert settings(describe(["vm"])[0], "identityfile") == [escaped, "/keys/%h"]


def test_each_worker_is_checked_against_the_last_key_that_gcloud_recorded_for_it(gcloud, home):
    node = gcloud.add("vm", [(f"10.0.0.{index}", None) for index in range(11)])
    gcloud.record_host_key(home, node, 1, "ssh-ed25519 AAAAbefore")
    newer = gcloud.record_host_key(home, node, 1, "ssh-ed25519 AAAAr+p/ir")
    tenth = gcloud.record_host_key(home, node, 10, "ssh-ed25519 AAAAnumber")
    gcloud.record_host_key(home, {"id": "1"}, 0, "ssh-ed25519 AAAAdeleted")
    with (home / ".ssh/google_compute_known_hosts").open("a") as file:
        # Where gcloud cannot read the guest attributes, the alias has no ending.
        file.write(f"tpu.{node['id']}-2 ssh-ed25519 AAAA\n")
    aliases = [settings(machine, "hostkeyalias") for machine in describe(["vm"])]
    assert aliases == [[], [newer], [f"tpu.{node['id']}-2"], *[[]] * 7, [tenth]]


@pytest.mark.parametrize(
    ("configuration", "kept"),
    [
        ("", "/etc/ssh/ssh_known_hosts /etc/ssh/ssh_known_hosts2 "),
        ("GlobalKnownHostsFile none", ""),
        (
            "Host 192.0.2.*\nGlobalKnownHostsFile /site\nUserKnownHostsFile /mine\n"
            "StrictHostKeyChecking yes\nProxyJump bastion\nPort 2222",
            "/site ",
        ),
    ],
)
def test_gclouds_known_hosts_are_added_and_nothing_else_changes(gcloud, home, configuration, kept):
    node = gcloud.add("vm", ONE)
    (home / ".ssh/config").write_text(configuration)
    [before] = describe(["vm"])
    gcloud.record_host_key(home, node, 0, "ssh-ed25519 AAAAsomekey")
    [after] = describe(["vm"])
    assert before.options == ()
    assert {word.partition("=")[0] for word in after.options[1::2]} == {
        "HostKeyAlias",
        "GlobalKnownHostsFile",
    }
    file = home / ".ssh/google_compute_known_hosts"
    assert settings(after, "globalknownhostsfile") == [f"{kept}{file}"]


def test_the_users_own_host_key_alias_is_kept(gcloud, home):
    gcloud.record_host_key(home, gcloud.add("vm", ONE), 0, "ssh-ed25519 AAAAsomekey")
    (home / ".ssh/config").write_text("HostKeyAlias mine\n")
    assert settings(describe(["vm"])[0], "hostkeyalias") == ["mine"]


@pytest.mark.parametrize(
    ("on_vm", "on_project", "accounts", "user"),
    [
        ({}, {}, ACCOUNTS, "ada"),
        (OS_LOGIN, {}, ACCOUNTS, "ada_example_com"),
        ({}, {"enable-oslogin": "true"}, ACCOUNTS, "ada_example_com"),
        ({"enable-oslogin": "FALSE"}, OS_LOGIN, ACCOUNTS, "ada"),
        (OS_LOGIN, {}, [{"username": "first"}, {"username": "second"}], "first"),
        (OS_LOGIN, {}, [*ACCOUNTS, {"username": "ada"}], "ada"),
    ],
)
def test_the_user_is_the_one_that_gcloud_would_take(gcloud, on_vm, on_project, accounts, user):
    gcloud.add("vm", ONE, metadata=on_vm or None)
    gcloud.set(metadata={PROJECT: on_project}, accounts=accounts)
    [machine] = describe(["vm"])
    assert machine.destination == f"{user}@192.0.2.2"
    assert "@" not in machine.login


def test_os_login_in_one_project_leaves_the_user_of_another_alone(gcloud):
    gcloud.add("a", ONE)
    far = gcloud.add("b", TWO[:1], project="far")
    gcloud.set(metadata={"far": OS_LOGIN}, accounts=ACCOUNTS)
    users = [machine.destination.partition("@")[0] for machine in describe(["a", far["name"]])]
    assert users == ["ada", "ada_example_com"]


def test_a_user_that_is_named_or_configured_wins_and_is_the_one_whose_keys_get_set_up(gcloud, home):
    gcloud.add("vm", ONE, metadata=OS_LOGIN)
    (home / ".ssh/config").write_text("Host 192.0.2.*\nUser configured\n")
    local = pwd.getpwuid(os.getuid()).pw_name
    for name, user in {"vm": "configured", "bob@vm": "bob", f"{local}@{ZONE}/vm": local}.items():
        [machine] = describe([name])
        assert settings(machine, "user") == [user]
        assert f" ssh {user}@vm " in machine.login


def test_a_project_that_may_not_be_read_does_not_stop_the_job(gcloud):
    gcloud.add("vm", ONE)
    gcloud.set(errors={"project-info": "Required 'compute.projects.get' permission"})
    assert describe(["vm"])[0].destination == "ada@192.0.2.2"


def test_os_login_without_a_user_says_how_to_get_one(gcloud):
    gcloud.add("vm", ONE, metadata=OS_LOGIN)
    assert f"`gcloud compute tpus tpu-vm ssh vm {WHERE} --worker=0` once" in refusal(
        ClusterError, "vm"
    )
    gcloud.set(errors={"os-login": "PERMISSION_DENIED: no"})
    assert "PERMISSION_DENIED" in (message := refusal(ClusterError, "vm"))
    assert "USER@NAME" in message


@pytest.mark.parametrize(
    "name", ["", "--help", "a b", "vm;id", "vm/us-east1-d", "us-east1/vm", "-o@vm", "a,", "vé"]
)
def test_what_is_not_a_name_never_reaches_gcloud(gcloud, name):
    assert "write NAME, ZONE/NAME" in refusal(Invalid, name)
    assert not gcloud.calls


def test_a_vm_named_twice_in_two_ways_is_refused(gcloud):
    gcloud.add("vm", ONE)
    assert f"bob@{ZONE}/vm: it is named twice" in refusal(Invalid, "vm", f"bob@{ZONE}/vm")


@pytest.mark.parametrize("program", ["gcloud", "ssh"])
def test_a_program_that_is_missing_or_broken_is_named(gcloud, program):
    gcloud.add("vm", ONE)
    (gcloud.bin / program).write_text("#!/no/such/interpreter\n")
    assert f"cannot run {program}" in refusal(Invalid, "vm")
    (gcloud.bin / program).unlink()
    assert f"needs {program}, which is not on PATH" in refusal(Invalid, "vm")


def test_a_mistake_in_sshs_configuration_is_shown(gcloud, home):
    gcloud.add("vm", ONE)
    (home / ".ssh/config").write_text("Usre ada\n")
    assert "line 1: Bad configuration option: usre" in refusal(Invalid, "vm")


@pytest.mark.parametrize(
    ("cloud", "kind", "words"),
    [
        ({"zone": None}, Invalid, "no zone: write ZONE/NAME"),
        ({"project": None}, Invalid, "gcloud config set project"),
        ({"zone": "us-east1-d"}, Invalid, "us-east1-d/nodes/vm' was not found. Check the name"),
        ({"errors": {"vm": "INVALID_ARGUMENT: Cloud TPU {x}"}}, Invalid, "{x}. Check the name"),
        ({"errors": {"vm": "for Cloud TPU nodes that are not TPU VM."}}, Invalid, "a TPU Node"),
        ({"errors": {"compute": LOGGED_OUT}}, ClusterError, "selected): run `gcloud auth login`"),
        ({"errors": {"vm": "PERMISSION_DENIED: 'tpu.nodes.get'"}}, ClusterError, "tpu.nodes.get"),
        ({"output": {"vm": "Welcome!\n{}"}}, ClusterError, r"'Welcome!\n{}\n', not a JSON object"),
        ({"output": {"vm": ""}}, ClusterError, "not a JSON object"),
        ({"output": {"vm": "[]"}}, ClusterError, "not a JSON object"),
        ({"output": {"vm": "{}"}}, ClusterError, "not as expected"),
    ],
)
def test_a_refusal_is_one_line_with_its_cause_and_without_the_warnings(gcloud, cloud, kind, words):
    gcloud.add("vm", ONE)
    gcloud.set(warning="WARNING: Python is old. Then run `gcloud auth login`.\n\n", **cloud)
    [line] = refusal(kind, "vm").splitlines()
    assert line.startswith("--tpu-vm vm: ")
    assert words in line
    assert "WARNING" not in line


@pytest.mark.parametrize("endpoints", [None, [], [{}], [{"ipAddress": ""}], [{"ipAddress": "-v"}]])
def test_a_vm_without_addresses_gives_no_machines(gcloud, endpoints):
    gcloud.add("vm", [], networkEndpoints=endpoints)
    assert "name the workers with --ssh" in refusal(ClusterError, "vm")


@pytest.mark.parametrize(
    ("state", "fix"),
    [
        ("CREATING", "try again when it is READY"),
        ("STOPPED", f"`gcloud compute tpus tpu-vm start vm {WHERE}`"),
        ("PREEMPTED", f"`gcloud compute tpus tpu-vm delete vm {WHERE}`, and create another"),
        ("NEWLY_INVENTED", f"`gcloud compute tpus tpu-vm describe vm {WHERE}`"),
    ],
)
def test_a_vm_that_is_not_ready_is_the_clouds_fault_and_has_its_fix(gcloud, state, fix):
    gcloud.add("vm", [], state=state, networkEndpoints=None, healthDescription="a {reason}")
    message = refusal(ClusterError, "vm")
    assert f"it is {state} (a {{reason}}), not READY" in message
    assert fix in message


def test_one_message_names_every_vm_that_fails_and_gives_each_cause_once(gcloud):
    gcloud.add("good", ONE)
    gcloud.add("a", ONE, state="CREATING")
    gcloud.add("b", ONE, state="CREATING")
    lines = refusal(Invalid, "a", "good", "typo", "b").splitlines()
    assert [line.partition(":")[0] for line in lines] == ["--tpu-vm a,b", "--tpu-vm typo"]


def test_gcloud_is_not_left_to_prompt_and_its_warnings_are_not_shown(gcloud):
    gcloud.add("vm", ONE)
    gcloud.set(prompts=True, warning="Updates are available for some Google Cloud CLI components.")
    script = (
        "from spmdjob.ssh.naming.tpu_vms import describe; print(describe(['vm'])[0].name, input())"
    )
    done = subprocess.run([sys.executable, "-c", script], input=b"typed", capture_output=True)
    assert (done.stdout, done.stderr) == (b"vm typed\n", b"")


def test_a_gcloud_that_never_answers_is_given_up(gcloud, monkeypatch):
    gcloud.set(hangs=True)
    monkeypatch.setattr(tpu_vms, "TIMEOUT_SECONDS", 0.2)
    assert "gcloud did not answer in 0.2 s" in refusal(ClusterError, "vm")
