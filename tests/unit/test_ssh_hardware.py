"""What a bare machine is told of its hardware."""

import math

import pytest

from spmd_supervisor.command.environment import altered_identity
from spmd_supervisor.command.members import member_variables
from spmd_supervisor.protocol import wire
from spmdjob.api.accelerators import GENERATIONS
from spmdjob.api.shape import HostId
from spmdjob.api.variables import job_variables, supervisor_setup
from spmdjob.ssh.hardware import hardware_variables
from tests.jobs import job


def told(host=(0, 0), address="10.0.{}.{}", **spec):
    spec = job(**spec).spec
    addresses = {one: address.format(*one) for one in spec.shape.host_ids()}
    return hardware_variables(spec, HostId(*host), addresses)


def started(host, **spec):
    """A supervisor's setup and environment."""
    one = job(**spec)
    env = job_variables(one, one.spec.shape, HostId(*host)) | told(host, **spec)
    return supervisor_setup(one.spec.shape, list(env), []), env


def test_cpu_and_gpu_hosts_are_told_of_no_tpu():
    assert told(hosts=2) == {"JAX_PLATFORMS": "cpu"}
    assert told(accelerator="nvidia-l4", hosts=2) == {}


def test_each_island_of_v3_8_is_a_whole_tpu_that_knows_no_other():
    assert told((1, 0), accelerator="v3-8", slices=2, islands=True) == {
        "PJRT_DEVICE": "TPU",
        "TPU_ACCELERATOR_TYPE": "v3-8",
        "TPU_TOPOLOGY": "2x2",
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        **dict.fromkeys(("TPU_CHIPS_PER_HOST_BOUNDS", "CHIPS_PER_HOST_BOUNDS"), "2,2,1"),
        **dict.fromkeys(("TPU_HOST_BOUNDS", "HOST_BOUNDS"), "1,1,1"),
        **dict.fromkeys(("TPU_TOPOLOGY_WRAP", "WRAP"), "false,false,false"),
        **dict.fromkeys(("TPU_TOPOLOGY_ALT", "ALT"), "false"),
    }


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"accelerator": "v3-32"}, "v3-32 4x4 2,2,1 2,2,1 false,false,false -"),
        ({"accelerator": "v4-32"}, "v4-32 2x2x4 2,2,1 1,1,4 false,false,false -"),
        ({"accelerator": "v5e-1"}, "v5litepod-1 1x1 1,1,1 1,1,1 false,false,false -"),
        ({"accelerator": "v5e-16"}, "v5litepod-16 4x4 2,2,1 2,2,1 false,false,false -"),
        ({"accelerator": "v5p-128"}, "v5p-128 4x4x4 2,2,1 2,2,4 true,true,true true"),
        (
            {"accelerator": "v5p-512", "topology": "4x4x16"},
            "v5p-512 4x4x16 2,2,1 2,2,16 true,true,true true",
        ),
        ({"accelerator": "v6e-8"}, "v6e-8 2x4 2,4,1 1,1,1 false,false,false -"),
        (
            {"accelerator": "v6e-8", "devicesPerHost": 4},
            "v6e-8 2x4 2,2,1 1,2,1 false,false,false -",
        ),
        ({"accelerator": "v6e-128"}, "v6e-128 8x16 2,2,1 4,8,1 false,true,false -"),
    ],
)
def test_a_machine_is_told_what_a_gke_node_would_say(spec, expected):
    names = ["ACCELERATOR_TYPE", "TOPOLOGY", "CHIPS_PER_HOST_BOUNDS", "HOST_BOUNDS"]
    names = [*(f"TPU_{name}" for name in names), "TPU_TOPOLOGY_WRAP", "ENABLE_ICI_RESILIENCY"]
    assert " ".join(told(**spec).get(name, "-") for name in names) == expected


def test_the_bounds_of_every_small_slice_hold_as_many_hosts_as_are_listed():
    for generation in GENERATIONS:
        for size in generation.listed_sizes:
            env = told(accelerator=f"{generation.name}-{size}")
            hosts = math.prod(map(int, env["TPU_HOST_BOUNDS"].split(",")))
            assert hosts == len(env["TPU_WORKER_HOSTNAMES"].split(",")), env


def test_a_host_lists_its_own_slice_and_finds_the_first_slice_by_address():
    env = told((1, 1), accelerator="tpu7x-16", slices=2)
    assert env["TPU_WORKER_ID"] == env["MEGASCALE_SLICE_ID"] == "1"
    assert env["TPU_WORKER_HOSTNAMES"] == "10.0.1.0,10.0.1.1"
    assert env["TPU_PROCESS_ADDRESSES"] == "10.0.1.0:8471,10.0.1.1:8471"
    assert env["MEGASCALE_COORDINATOR_ADDRESS"] == "10.0.0.0:8080"


def test_an_ipv6_address_is_kept_apart_from_its_port():
    env = told(accelerator="tpu7x-16", address="fd00::{}:{}")
    assert env["TPU_PROCESS_ADDRESSES"] == "[fd00::0:0]:8471,[fd00::0:1]:8471"


@pytest.mark.parametrize(
    ("host", "spec"),
    [
        ((0, 0), {"accelerator": "v3-8"}),
        ((2, 0), {"accelerator": "v3-8", "slices": 3, "islands": True}),
        ((1, 3), {"accelerator": "v3-32", "slices": 2, "islands": True}),
        ((1, 1), {"accelerator": "v4-16", "slices": 2}),
    ],
)
def test_the_supervisor_finds_nothing_altered(host, spec):
    assert altered_identity(*started(host, **spec)) is None


def test_slices_that_go_on_without_the_first_meet_at_the_next_ones_address():
    setup, env = started((2, 1), accelerator="v4-16", slices=3, minSlices=1)
    order = wire.Order(1, "run", coordinator="10.0.1.0:8601", members=(1, 2))
    env = member_variables(setup, env, order)
    assert env["MEGASCALE_COORDINATOR_ADDRESS"] == "10.0.1.0"
    assert env["TPU_WORKER_HOSTNAMES"] == "10.0.2.0,10.0.2.1"
    assert altered_identity(setup, env) is None
