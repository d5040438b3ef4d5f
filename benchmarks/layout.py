"""Link loads against JAX's layouts, and the time to plan the largest slices."""

import contextlib
import time
from collections import Counter

import jax
import numpy as np
from jax.experimental import mesh_utils

from spmd.jax import make_mesh
from spmd.layout.links import link_loads
from tests.tpu import devices_of

SLICES = (
    *("v3-8", "v3-32", "v4-16", "v4-32", "v4-128", "v4-256", "v5p-128"),
    *("v5e-8", "v5e-16", "v5e-32", "v5e-256", "v6e-8", "v6e-16", "v6e-32", "v6e-256"),
    *("tpu7x-16", "tpu7x-128"),
)
LARGE_MESHES = (
    ("v5p-17920", (8960,)),
    ("v5p-17920", (140, 16, 4)),
    ("v5p-17920", (70, 16, 8)),
    ("v5p-17920", (7, 5, 4, 16, 4)),
    ("tpu7x-18432", (18, 128, 8)),
)


def shapes_of(devices, most_axes=3):
    """Every ordered way to split the devices over that many axes or fewer, none of size 1."""
    yield (devices,)
    if most_axes > 1:
        for first in range(2, devices):
            if devices % first == 0:
                yield from ((first, *rest) for rest in shapes_of(devices // first, most_axes - 1))


def axes_of(shape):
    return {f"axis{i}": size for i, size in enumerate(shape)}


def loads_of(mesh_devices):
    """Innermost axis first, so that tuples compare as layouts do."""
    coords = np.reshape([device.coords for device in mesh_devices.flat], (*mesh_devices.shape, 3))
    return link_loads(coords, mesh_devices.flat[0].device_kind)[::-1]


def jax_layouts(shape, devices):
    """Each layout that JAX will make for this shape, by any of its options."""
    refusals = (NotImplementedError, ValueError, AssertionError, TypeError)
    for split in (False, True):
        for contiguous in (False, True):
            with contextlib.suppress(*refusals):
                yield mesh_utils.create_device_mesh(
                    shape, devices, allow_split_physical_axes=split, contiguous_submeshes=contiguous
                )
    with contextlib.suppress(*refusals):
        yield jax.make_mesh(shape, tuple(axes_of(shape)), devices=devices).devices


def compare(accelerator):
    """For each shape: our loads, and those of JAX's best layout."""
    devices = devices_of(accelerator)
    return {
        shape: (
            loads_of(make_mesh(axes_of(shape), devices=devices).devices),
            min(map(loads_of, jax_layouts(shape, devices)), default=(np.inf,)),
        )
        for shape in shapes_of(len(devices))
    }


def _plan(shape, devices, layout):
    began = time.process_time()
    mesh = make_mesh(axes_of(shape), devices=devices, layout=layout)
    return f"{time.process_time() - began:.2f}", loads_of(mesh.devices)[::-1]


def main():
    print("| Slice | Shapes | Better | Equal | Worse | Innermost load, ours / JAX's best |")
    print("|---|---|---|---|---|---|")
    results = {accelerator: list(compare(accelerator).values()) for accelerator in SLICES}
    results["all"] = [pair for pairs in results.values() for pair in pairs]
    for name, pairs in results.items():
        signs = Counter((ours > best) - (ours < best) for ours, best in pairs)
        ratio = sum(ours[0] for ours, _ in pairs) / sum(best[0] for _, best in pairs)
        print(f"| {name} | {len(pairs)} | {signs[-1]} | {signs[0]} | {signs[1]} | {ratio:.2f} |")

    print("\n| Slice | Mesh | CPU seconds | JAX's | Loads | JAX's |")
    print("|---|---|---|---|---|---|")
    for accelerator, shape in LARGE_MESHES:
        devices = devices_of(accelerator)
        seconds, loads = _plan(shape, devices, "spmd")
        try:
            jax_seconds, jax_loads = _plan(shape, devices, "jax")
        except ValueError:
            jax_seconds, jax_loads = "", "no layout"
        mesh = "x".join(map(str, shape))
        print(f"| {accelerator} | {mesh} | {seconds} | {jax_seconds} | {loads} | {jax_loads} |")
