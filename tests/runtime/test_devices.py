"""The computed devices, against what can be known without libtpu. tests/libtpu has the rest."""

import subprocess
import sys
from collections import Counter

import pytest
from jax.experimental.pallas import tpu as pallas

from spmd.layout.tpus import GENERATIONS, named_slice
from tests.runtime.launcher import ROOT, clean_environment
from tests.tpu import devices_of

by_generation = pytest.mark.parametrize("generation", GENERATIONS, ids=lambda row: row.name)


@pytest.mark.parametrize(
    ("name", "ids", "last_of_host_1"),
    [
        # As JAX's guide to multi-process programs prints them, from a real slice.
        ("v5e-16", [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]], (3, 1, 0, 0)),
        ("v3-32", [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]], (3, 1, 0, 1)),
    ],
)
def test_devices_are_numbered_as_real_slices_number_them(name, ids, last_of_host_1):
    devices = devices_of(name)
    hosts = [[d for d in devices if d.process_index == host] for host in range(len(ids))]
    assert [[device.id for device in host] for host in hosts] == ids
    assert (*hosts[1][-1].coords, hosts[1][-1].core_on_chip) == last_of_host_1


@by_generation
def test_every_place_in_a_slice_has_one_device_and_every_host_a_block_of_them(generation):
    for size in generation.sizes[:10]:
        tpu = named_slice(name := f"{generation.name}-{size}")
        devices = devices_of(name, slices=2)
        count = 2 * size // generation.counted_per_chip * generation.devices_per_chip
        assert len({(d.slice_index, d.coords, d.core_on_chip) for d in devices}) == count
        assert len({device.id for device in devices}) == len(devices) == count
        blocks = Counter(
            (
                d.process_index,
                d.slice_index,
                *(at // side for at, side in zip(d.coords, tpu.host_sides, strict=True)),
            )
            for d in devices
        )
        assert [block[0] for block in blocks] == list(range(2 * tpu.hosts))
        assert set(blocks.values()) == {tpu.devices_per_host}


@by_generation
def test_a_devices_memory_is_what_jaxs_own_table_says(generation):
    chip = pallas.ChipVersion(generation.name.removeprefix("tpu"))
    cores = generation.counted_per_chip // generation.devices_per_chip
    theirs = pallas.get_tpu_info_for_chip(chip, cores).hbm_capacity_bytes * cores
    # JAX rounds to three digits, and has v2's 16 as decimal gigabytes.
    unit = 10**9 / 2**30 if generation.name == "v2" else 1
    ours = devices_of(f"{generation.name}-8")[0].memory_bytes
    assert ours * unit == pytest.approx(theirs, rel=0.005)


def test_without_libtpu_compiling_says_in_one_line_what_to_install():
    without_it = (
        "import runpy, sys; sys.modules['libtpu'] = None; "
        "runpy.run_path('examples/memory/plan.py', run_name='__main__')"
    )
    result = subprocess.run(
        [sys.executable, "-c", without_it],
        cwd=ROOT,
        env=clean_environment(),
        capture_output=True,
        text=True,
        check=False,
    )
    [line] = result.stderr.splitlines()
    assert "needs libtpu" in line
    assert line.endswith("run `pip install 'jax[tpu]'`")
    assert (result.returncode, result.stdout) == (2, "")
