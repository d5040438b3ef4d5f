"""Meshes on the computed devices of real slices."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import mesh_utils

from benchmarks.layout import SLICES, axes_of, compare, loads_of, shapes_of
from spmd.jax import Axis, compile_only_devices, make_mesh
from spmd.layout.links import busiest_links
from spmd.layout.mesh import Place, lay_out
from spmd.layout.tpus import named_slice, wraparound
from spmdjob.api.accelerators import GENERATIONS, tpu_slice
from tests.tpu import devices_of


def attribute(mesh, name):
    return np.reshape([getattr(device, name) for device in mesh.devices.flat], mesh.devices.shape)


def walk_every_flow(rings, sides, wraps):
    flows = Counter()
    for ring in rings:
        for i, hop in itertools.product(range(len(ring)), (1, -1)):
            at, goal = list(ring[i]), ring[(i + hop) % len(ring)]
            for direction, side in enumerate(sides):
                distance = goal[direction] - at[direction]
                way = 1 if distance > 0 else -1
                if wraps[direction] and side - abs(distance) < abs(distance):
                    way = -way
                while at[direction] != goal[direction]:
                    flows[direction, way, *at] += 1
                    at[direction] = (at[direction] + way) % side
    return [max((n for link, n in flows.items() if link[0] == d), default=0) for d in range(3)]


@given(
    st.tuples(*[st.integers(1, 6)] * 3),
    st.tuples(*[st.booleans()] * 3),
    st.tuples(st.integers(1, 4), st.integers(1, 9)),
    st.integers(0, 1000),
)
def test_link_loads_equal_a_count_made_hop_by_hop(sides, wraps, shape, seed):
    rings = np.random.default_rng(seed).integers(sides, size=(*shape, 3))
    assert busiest_links(rings, sides, wraps) == walk_every_flow(rings.tolist(), sides, wraps)


@pytest.mark.parametrize(
    ("accelerator", "wraps"),
    [
        ("v2-512", "---"),
        ("v3-512", "---"),
        ("v4-64", "---"),
        ("v4-128", "xyz"),
        ("v5e-128", "-y-"),
        ("v5p-384", "xyz"),
        ("v6e-64", "---"),
        ("v6e-256", "xy-"),
        ("tpu7x-128", "xyz"),
    ],
)
def test_each_generation_has_its_wraparound_links(accelerator, wraps):
    devices = devices_of(accelerator)
    sides = np.max([device.coords for device in devices], axis=0) + 1
    assert wraparound(devices[0].device_kind, sides) == tuple(way != "-" for way in wraps)


def test_of_211_common_shapes_none_is_worse_than_jax_and_110_are_better():
    results = {(name, shape): pair for name in SLICES for shape, pair in compare(name).items()}
    assert len(results) == 211
    assert [case for case, (ours, best) in results.items() if ours > best] == []
    assert sum(ours < best for ours, best in results.values()) >= 110


@pytest.mark.parametrize("name", ["v2-32", "v3-128", "v5e-128", "v5p-384", "v5p-640", "tpu7x-64"])
def test_other_slices_are_never_worse_than_jax_either(name):
    assert [shape for shape, (ours, best) in compare(name).items() if ours > best] == []


@pytest.mark.parametrize("slices", [1, 3])
@pytest.mark.parametrize("name", ["v2-8", "v3-8", "v4-16", "v5e-8", "v5p-32", "v6e-4", "tpu7x-8"])
def test_any_axes_that_fit_get_every_device_once(name, slices):
    devices = devices_of(name, slices=slices)
    for shape in shapes_of(len(devices), most_axes=4):
        for sizes in (shape, (1, *shape), (*shape, 1)):
            mesh = make_mesh(axes_of(sizes), devices=devices)
            assert mesh.devices.shape == sizes
            assert sorted(mesh.device_ids.flat) == sorted(device.id for device in devices)


def test_the_largest_slice_gets_unshared_links_on_its_inner_axes():
    mesh = make_mesh(axes_of((70, 16, 8)), devices=devices_of("v5p-17920"))
    assert len(set(mesh.device_ids.flat)) == 8960
    assert loads_of(mesh.devices)[:2] == (1, 1)


def test_the_innermost_axis_stays_on_a_chip_or_a_host_when_it_can():
    pairs = make_mesh({"data": -1, "model": 2}, devices=devices_of("tpu7x-16"))
    assert loads_of(pairs.devices)[0] == 0
    fours = make_mesh({"data": -1, "model": 4}, devices=devices_of("v4-16"))
    assert not np.ptp(attribute(fours, "process_index"), axis=1).any()


def test_slices_go_to_the_outer_axes_or_to_the_axis_that_asks():
    devices = devices_of("v6e-16", slices=4)
    outer = attribute(make_mesh({"a": 2, "b": 8, "c": 4}, devices=devices), "slice_index")
    assert outer[:, :, 0].tolist() == [[0] * 4 + [1] * 4, [2] * 4 + [3] * 4]
    assert not np.ptp(outer, axis=2).any()
    asked = make_mesh([Axis("a", 16), Axis("b", 4, slices=4)], devices=devices)
    assert attribute(asked, "slice_index").tolist() == [[0, 1, 2, 3]] * 16


def test_the_order_in_which_devices_are_given_does_not_matter():
    devices = devices_of("v4-32", slices=2)
    axes = {"data": -1, "model": 8}
    assert make_mesh(axes, devices=devices[::-1]) == make_mesh(axes, devices=devices)


def test_part_of_a_slice_gets_a_mesh_even_if_it_is_no_box():
    devices = devices_of("v5e-16")[3:9]
    assert set(make_mesh({"a": 3, "b": 2}, devices=devices).devices.flat) == set(devices)


def test_jax_s_own_layout_can_be_asked_for():
    devices = devices_of("v6e-32", slices=2)
    expected = mesh_utils.create_hybrid_device_mesh(
        (2, 16), (2, 1), devices, allow_split_physical_axes=True
    )
    axes = {"data": 4, "model": 16}
    assert make_mesh(axes, devices=devices, layout="jax").devices.tolist() == expected.tolist()
    assert make_mesh(axes, devices=devices).devices.tolist() != expected.tolist()


def test_without_a_torus_inner_axes_stay_on_a_host_and_outer_ones_cross_slices():
    places = [Place(slice=process // 2, process=process) for _ in range(4) for process in range(4)]
    indices = lay_out(places, [Axis("data", 2), Axis("fsdp", 2), Axis("model", 4)])
    processes = np.array([place.process for place in places])[indices]
    assert processes.tolist() == [[[0] * 4, [1] * 4], [[2] * 4, [3] * 4]]


def test_slices_of_unequal_size_are_refused():
    with pytest.raises(ValueError, match=r"equally many devices from each slice, but has \[2, 1\]"):
        lay_out([Place(0, 0), Place(0, 0), Place(1, 1)], [Axis("data", -1)])


@pytest.mark.parametrize("generation", GENERATIONS, ids=lambda generation: generation.name)
def test_a_name_means_the_same_slice_here_as_in_a_manifest(generation):
    for name in (f"{generation.name}-{size}" for size in generation.sizes):
        assert named_slice(name) == tpu_slice(name, None, None)


@pytest.mark.parametrize(
    ("name", "topology", "message"),
    [
        ("h100", None, "is not a TPU; use a name like v5p-128"),
        ("v5p-100", None, "the nearest are v5p-64 and v5p-128"),
        ("v5p-256", "4x4x4", "its 128 chips are usually 4x4x8"),
        ("v6e-16", "four", "its 16 chips are usually 4x4"),
    ],
)
def test_a_slice_that_does_not_exist_is_refused(name, topology, message):
    with pytest.raises(ValueError, match=message):
        compile_only_devices(name, topology=topology)
