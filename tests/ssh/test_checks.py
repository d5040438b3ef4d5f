"""Every host is checked before any starts, and one message says what is wrong with each."""

import pytest

from tests.jobs import env
from tests.ssh.user import about, script

BEGINS = script("touch(f'up.0.{host}')")
# No older Python is at hand, so this one is made to say that it is.
OLD_PYTHON = """#!/usr/bin/python3
import sys
sys.version_info, sys.version = (3, 8, 10, "final", 0), "3.8.10 (default)"
sys.argv = sys.argv[sys.argv.index("-c") + 1 :]
exec(sys.argv[0])
"""


def refusal(user, *flags, **spec):
    message = user.run(*flags, **{"command": BEGINS} | spec).ends(3).log
    assert not user.marked("up.*")
    return message


def test_one_message_names_each_host_that_fails_and_its_fix_and_nothing_starts(make_user):
    user = make_user(9)
    good, stranger, changed, unknown, off, full, bare, old, lacking = user.hosts
    for host in user.hosts:
        host.run("sh", "-c", "mkdir bin; ln -s /usr/bin/python3 bin; ln -s /bin/true bin/train")
    stranger.add_banner()
    stranger.refuse_user_key()
    changed.change_host_key()
    user.rig.laptop.forget_host_key(unknown)
    off.power_off()
    full.fill_disk(leave_mib=8)
    (bare.home / "bin/python3").unlink()
    (lacking.home / "bin/train").unlink()
    (python := old.home / "bin/python3").unlink()
    python.write_text(OLD_PYTHON)
    python.chmod(0o755)
    known_hosts = user.folder / ".ssh/known_hosts"
    known = known_hosts.read_text()

    message = refusal(user, "--python", "bin/python3", command=["train"])
    for host, words in {
        stranger: ["your key", "ssh-copy-id"],
        changed: ["changed", "ssh vm2"],
        unknown: ["host key", "ssh vm3"],
        off: ["route"],
        full: ["MiB"],
        bare: ["bin/python3", "--python"],
        old: ["3.8", "3.9"],
        lacking: ["train"],
    }.items():
        assert all(word in about(host, message) for word in words), message
    assert not about(good, message)
    assert known_hosts.read_text() == known
    assert not list(good.home.glob(".spmdjob/jobs/*"))
    user.sees_nothing_running()


def test_a_tpu_that_is_missing_open_or_locked_is_named_and_its_holder_is_left_alone(make_user):
    user = make_user(4)
    free, missing, opened, locked = user.hosts
    for host in (free, opened, locked):
        host.add_accelerator()
    hold = "; open({!r}, 'w'); import signal; signal.pause()"
    opens = "chip = open('/dev/accel0')"
    locks = "import fcntl; fcntl.lockf(lock := open('/tmp/libtpu_lockfile', 'w'), fcntl.LOCK_EX)"
    holders = {
        host: host.start("python3", "-c", takes + hold.format(str(user.marks / host.name)))
        for host, takes in {opened: opens, locked: locks}.items()
    }
    user.until(lambda: len(user.marked("vm*")) == 2)

    message = refusal(user, accelerator="v4-32")
    assert "/dev/accel" in about(missing, message)
    assert str(opened.own_pid(holders[opened].pid)) in about(opened, message)
    assert "libtpu_lockfile" in about(locked, message)
    assert not about(free, message)

    user.run(accelerator="v4-32", command=BEGINS, env=env(JAX_PLATFORMS="cpu")).ends(0)
    assert [holder.poll() for holder in holders.values()] == [None, None]


@pytest.mark.slow
def test_a_closed_port_is_named_and_other_ports_can_be_chosen(user):
    for host in user.hosts:
        host.add_accelerator()
    with user.rig.firewall(user.hosts[0], "8477:65535"):
        message = about(user.hosts[0], refusal(user, accelerator="v4-16"))
        assert "8600" in message
        assert "--ports" in message
        command = script("say('meet at', os.environ['SPMD_COORDINATOR'])")
        job = user.run("--ports", "8473-8476", accelerator="v4-16", command=command).ends(0)
    assert f"meet at {user.hosts[0].address}:847" in job.log


@pytest.mark.slow
def test_the_ports_that_tpus_use_within_a_slice_and_between_slices_are_checked(make_user):
    user = make_user(4)
    for host in user.hosts:
        host.add_accelerator()
    with user.rig.firewall(user.hosts[3], 8471), user.rig.firewall(user.hosts[0], 8080):
        message = refusal(user, accelerator="v4-16", slices=2)
    assert "8471" in about(user.hosts[3], message)
    assert "8080" in about(user.hosts[0], message)


@pytest.mark.slow
def test_cpu_hosts_that_reach_each_other_only_on_the_chosen_ports_are_refused(user):
    with user.rig.firewall(user.hosts[1], "8608:65535"):
        assert "port" in about(user.hosts[1], refusal(user))


def test_a_stated_address_is_used_as_it_is_and_checked_like_any_other(user):
    vm0 = user.hosts[0]
    assert vm0.laptop_address in refusal(user, on=f"vm0={vm0.laptop_address},vm1")
    user.rig.put_behind_nat(vm0)
    command = script("say('meet at', os.environ['SPMD_COORDINATOR'])")
    job = user.run(on=f"vm0={vm0.public_address},vm1", command=command).ends(0)
    assert f"meet at {vm0.public_address}:" in job.log


def test_a_second_job_on_a_busy_host_is_refused_until_the_first_has_ended(make_user):
    user = make_user(3)
    first = user.run(on="vm0,vm1", name="first", hosts=2)
    user.sees_attempt(0, hosts=2)
    second = {"on": "vm2,vm1", "name": "second", "hosts": 2, "command": script("touch('second')")}
    message = user.run("--replace", **second).ends(3).log
    assert "first" in about(user.hosts[1], message)
    assert not about(user.hosts[2], message)
    assert not user.marked("second")
    user.mark("end")
    assert first.ends(0).status["attempt"] == 0
    user.run(**second).ends(0)


def test_of_two_jobs_that_race_for_the_same_hosts_no_more_than_one_starts(user):
    def racer(name, on):
        return user.run(
            name=name, on=on, command=script(f"touch(f'{name}.{{host}}'); until('end')")
        )

    racers = {"a": racer("a", "vm0,vm1"), "b": racer("b", "vm1,vm0")}

    def has_started(name):
        return len(user.marked(f"{name}.*")) == 2

    user.until(lambda: all(has_started(n) or r.process.poll() for n, r in racers.items()))
    assert len(user.marked("[ab].*")) in (0, 2)
    user.mark("end")
    for name, command in racers.items():
        command.ends(0 if has_started(name) else 3)
    user.sees_nothing_running()
