"""The computed devices, on which every other test of a TPU rests, against libtpu's own."""

import pytest

from benchmarks.layout import SLICES
from spmd.jax import compile_only_devices
from tests.tpu import devices_of

SMALL = [
    *((name, 1) for name in ("v3-8", "v3-32", "v4-8", "v5e-1", "v5e-8", "v5e-32", "v5p-128")),
    *(("tpu7x-2", 1), ("tpu7x-32", 1), ("v4-16", 3), ("v6e-16", 2), ("tpu7x-16", 2)),
]
OTHERS = ("v2-8", "v2-512", "v3-512", "v4-64", "v5e-128", "v5p-384", "v5p-17920", "tpu7x-2048")


def described(devices):
    """libtpu gives a slice's index only if there are several."""
    return sorted(
        (
            *(device.id, device.platform, device.device_kind, tuple(device.coords)),
            *(device.core_on_chip, device.process_index, getattr(device, "slice_index", 0)),
        )
        for device in devices
    )


@pytest.mark.parametrize(
    ("name", "slices"), dict.fromkeys([*SMALL, *((name, 1) for name in (*SLICES, *OTHERS))])
)
def test_the_computed_devices_are_libtpus(name, slices):
    theirs = compile_only_devices(name, slices=slices)
    assert described(devices_of(name, slices=slices)) == described(theirs)


def test_so_are_those_of_a_topology_that_is_not_the_usual_one():
    theirs = compile_only_devices("v4-256", topology="8x4x4")
    assert described(devices_of("v4-256", topology="8x4x4")) == described(theirs)


@pytest.mark.parametrize(("name", "slices"), SMALL)
def test_a_program_may_use_nearly_all_of_the_nominal_memory(name, slices):
    usable = sum(d.device_memory_bytes_limit for d in compile_only_devices(name, slices=slices))
    nominal = sum(device.memory_bytes for device in devices_of(name, slices=slices))
    assert 0.95 < usable / nominal <= 1
