"""What the ssh backend works out with no machine at hand."""

import signal

import pytest

from spmd_supervisor.host.probes import ANY_PORT, REACHED, SILENT
from spmd_supervisor.protocol import wire
from spmdjob.api.shape import HostId
from spmdjob.api.status import FailureKind
from spmdjob.errors import Invalid
from spmdjob.ssh import plan
from spmdjob.ssh.naming.machine import Machine
from spmdjob.ssh.naming.site import Site, forget, recall, remember
from spmdjob.ssh.reaching import troubles
from spmdjob.ssh.reaching.tunnel import command_line
from spmdjob.ssh.record import Addresses, Record, Stamp
from spmdjob.ssh.running import instances
from spmdjob.ssh.starting import routes
from spmdjob.ssh.starting.routes import Route
from tests.jobs import job

VM = Machine("vm", "ada@vm")


def machines(count, **fields):
    return [Machine(f"vm{i}", f"vm{i}", **fields) for i in range(count)]


@pytest.mark.parametrize(
    ("spec", "named", "words"),
    [
        (
            {},
            machines(2),
            r"1 host, and 2 machines are named \(vm0 and vm1\); name 1, or use --set hosts=2",
        ),
        ({"accelerator": "v3-8"}, machines(2), "--set slices=2 --set islands=true"),
        (
            {"accelerator": "v4-32"},
            machines(3),
            "has 4 hosts, and 3 machines are named .*; name 4$",
        ),
        (
            {"accelerator": "v4-8"},
            machines(1, tpu_vm="a", accelerator="v3-8"),
            "a is a v3-8, and job asks for v4-8; use --set accelerator=v3-8",
        ),
        (
            {"accelerator": "v4-16", "slices": 2},
            machines(2, tpu_vm="a", accelerator="v4-16"),
            "has 2 slices, and --tpu-vm names 1 VM",
        ),
    ],
)
def test_machines_that_do_not_fit_are_refused_with_the_fix(spec, named, words):
    with pytest.raises(Invalid, match=words):
        plan.check_fit(job(**spec), named)


def test_a_tpu_fits_under_either_of_its_names():
    plan.check_fit(job(accelerator="v5e-16"), machines(4, tpu_vm="a", accelerator="v5litepod-16"))


@pytest.mark.parametrize("text", ["", "80", "8607-8600", "70000", "8600;8601", "eight"])
def test_ports_that_cannot_be_used_are_refused(text):
    with pytest.raises(Invalid, match="from 1024 to 65535"):
        plan.read_ports(text, job().spec.shape)


def test_ports_are_lists_and_ranges_and_islands_need_two():
    assert plan.read_ports("8476, 8600-8601,8476", job().spec.shape) == [8476, 8600, 8601]
    with pytest.raises(Invalid, match="--ports 8476-8477"):
        plan.read_ports("8476", job(islands=True, slices=2).spec.shape)


def test_an_island_meets_at_its_near_address_and_opens_its_door_at_the_far_one():
    record = Record(
        stamp=Stamp(1, "a", 0),
        job=job(islands=True, slices=2, hosts=2),
        secret="s",
        machines=list("abcd"),
        addresses=Addresses(near=["n0", "n1", "fd00::2", "n3"], far=["f0", "f1", "f2", "f3"]),
        ports=[10, 11, 12, 13],
    )
    roster = wire.Roster(1, (wire.Seat(0, 0), wire.Seat(1, 3)))
    order = plan.addressed(wire.Order(3, wire.RUN, roster=roster), 1, record)
    assert (order.coordinator, order.next_coordinator) == ("[fd00::2]:11", "[fd00::2]:10")
    assert [seat.door for seat in order.roster.seats] == ["f0:12", "f2:13"]


def tried(**spec):
    return routes.routes(job(**spec).spec.shape, [8600, 8601])


def test_a_tpu_job_needs_only_its_fixed_ports():
    found = [route for route in tried(accelerator="v4-16", slices=2) if not route.optional]
    pairs = {
        p: {(r.source, r.target) for r in found if r.port == p} for p in {r.port for r in found}
    }
    to_the_first = {(0, 0), (1, 0), (2, 0), (3, 0)}
    assert pairs == {
        8600: to_the_first,
        8601: to_the_first,
        8471: {(0, 1), (1, 0), (2, 3), (3, 2)},
        8080: {(0, 2), (2, 0), (1, 3), (3, 1)},
    }


def test_each_slice_that_may_come_first_is_tried_as_the_coordinator():
    assert {route.target for route in tried(slices=3, minSlices=2) if route.port == 8600} == {0, 1}


def test_islands_of_one_process_need_only_their_doors():
    found = tried(accelerator="v3-8", islands=True, slices=2)
    assert found == [Route(0, 1, 8601, far=True), Route(1, 0, 8601, far=True)]
    assert Route(0, 1, ANY_PORT, far=True) in tried(
        islands=True, slices=2, devicesPerHost=2, processesPerHost=2
    )


def test_a_closed_port_is_told_at_the_address_that_otherwise_works():
    ways = [Route(1, 0, 8476), Route(1, 0, 8482)]
    outcomes = {
        "172.17.0.1": dict.fromkeys(ways, SILENT),
        "10.0.0.5": dict(zip(ways, [REACHED, SILENT], strict=True)),
    }
    assert routes.explain(outcomes, ["vm0", "vm1"], [8476, 8482]) == (
        "vm1 cannot reach it on TCP port 8482 at 10.0.0.5; allow that in the firewall, "
        "or choose open ports with --ports 8476"
    )


def test_ssh_is_told_nothing_about_host_keys_and_no_name_can_be_an_option():
    words = command_line(VM, "my env/python", shared=True)
    assert not [word for word in words if "Host" in word or "Strict" in word]
    assert words[-3:-1] == ["--", "ada@vm"]
    assert words[-1].startswith("'my env/python' -I -S -c ")


@pytest.mark.parametrize(
    ("code", "stderr", "words"),
    [
        (
            255,
            "Permission denied (tours)\n\n\n1\n2\n3\nssh: connect to host vm port 22: refused",
            "is up",
        ),
        (255, "ssh: Could not resolve hostname vm: Name or service not known", "resolve"),
        (255, "Banner\nada@vm: Permission denied (publickey).\r\n", "ssh-copy-id"),
        (255, "Host key verification failed.", "run `ssh ada@vm` once"),
        (255, "IDENTIFICATION HAS CHANGED!\n1\n2\n3\nHost key verification failed.", "has changed"),
        (127, "bash: line 1: python3: command not found", "--python"),
        (1, "This account is currently not available.", "not available"),
        (None, "", "has not finished"),
    ],
)
def test_a_failure_of_ssh_is_given_its_fix(code, stderr, words):
    assert words in str(troubles.of_ssh(VM, "python3", code, stderr))


def test_a_crowded_sshd_is_tried_again_before_it_counts():
    said = "kex_exchange_identification: read: Connection reset by peer\nConnection reset by vm"
    assert troubles.of_ssh(VM, "python3", 255, said).passing


@pytest.mark.parametrize(
    ("stated", "reason", "kind"),
    [
        ({"rebooted": True}, "NodeLost", FailureKind.INFRASTRUCTURE),
        ({"rebooted": True, "code": 143, "report": {}}, "NodeLost", FailureKind.INFRASTRUCTURE),
        ({}, "NodeLost", FailureKind.INFRASTRUCTURE),
        ({"code": 1, "report": {}}, "Terminated", FailureKind.INFRASTRUCTURE),
        ({"code": -signal.SIGKILL}, "ContainerExited", FailureKind.WORKLOAD),
    ],
)
def test_only_a_supervisor_that_dies_alone_is_the_workloads_fault(stated, reason, kind):
    usual = {"uid": "i", "attempt": 0, "wave": 0, "created": 1, "alive": False, "rebooted": False}
    ending = instances.read_instance(HostId(0, 0), "vm", usual | stated, 30).ending
    assert (ending.reason, ending.kind) == (reason, kind)


def test_a_note_of_machines_is_forgotten_only_with_those_machines(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    site = Site((Machine("vm:22", "vm", ("-p", "22"), known_addresses=("a",)),), "./venv/python")
    remember("job", site)
    forget("job", Site((VM,)))
    assert recall("job") == site
    assert recall("../ssh/job") is None
    forget("job", site)
    assert recall("job") is None
