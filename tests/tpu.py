"""TPU devices for tests and benchmarks, with no libtpu."""

from spmd.layout.devices import computed_devices
from spmd.layout.tpus import named_slice


def devices_of(accelerator, *, topology=None, slices=1):
    """What `compile_only_devices` would describe. tests/libtpu holds the two against each other."""
    return computed_devices(named_slice(accelerator, topology), slices)
