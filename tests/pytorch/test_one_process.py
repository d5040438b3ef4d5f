"""What needs no second host."""

import subprocess

import pytest

from spmd.layout.axes import Axis
from spmd.layout.links import kind_wired_like
from spmd.layout.tpus import wraparound
from spmdjob.local.plan import CannotRunLocally, local_shape
from tests.jobs import job, mesh
from tests.pytorch import hosts
from tests.runtime import stores
from tests.runtime.launcher import ROOT
from tests.tpu import devices_of


@pytest.mark.timeout(1800)  # It is many tests in one.
def test_the_tests_that_run_inside_the_torch_environment_pass():
    if obstacle := hosts.obstacle_to_torch():
        pytest.skip(obstacle)
    command = [hosts.PYTHON, "-m", "pytest", "-q", "--tb=short", "tests/pytorch/inside"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr


@pytest.mark.timeout(1800)  # It is many tests in one.
def test_the_claims_on_storage_hold_in_a_bucket():
    if obstacle := hosts.obstacle_to_torch():
        pytest.skip(obstacle)
    stores.pass_in_a_bucket(hosts.PYTHON, "tests/pytorch/inside/test_checkpoint_storage.py")


def folded(**spec):
    return local_shape(job(**spec).spec.shape, hosts=None, slices=None, limit=4, one_process=True)


def test_one_process_holds_the_devices_of_every_slice_in_the_same_mesh():
    shape = folded(accelerator="v5e-16", slices=2, mesh=mesh(fsdp=-1, stage=(2, 2)))
    assert (shape.slices, shape.hosts, shape.devices) == (1, 1, 32)
    assert shape.mesh == (Axis("fsdp", -1), Axis("stage", 2))


def test_too_many_devices_for_one_process_are_refused_with_a_way_to_shrink():
    with pytest.raises(CannotRunLocally, match=r"256 devices.*--hosts 2"):
        folded(accelerator="v6e-256")


@pytest.mark.parametrize(
    "accelerator",
    ["v2-512", "v3-512", "v4-8", "v4-128", "v5e-16", "v5p-32", "v6e-256", "tpu7x-8", "tpu7x-128"],
)
def test_coordinates_alone_tell_which_sides_wrap(accelerator):
    devices = devices_of(accelerator)
    coords = [(*device.coords, device.core_on_chip) for device in devices]
    sides = [max(side) + 1 for side in zip(*coords, strict=True)][:3]
    assert wraparound(kind_wired_like(coords), sides) == wraparound(devices[0].device_kind, sides)


def test_the_environment_is_activated_as_the_manual_says():
    if obstacle := hosts.obstacle_to_torch():
        pytest.skip(obstacle)
    command = ["bash", "-ec", "source .venv-torch/bin/activate; cd /; command -v python"]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == f"{hosts.PYTHON}\n"
