"""Which example goes in which row, and which process holds that row."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.layout import axes_of, shapes_of
from spmd.jax import make_mesh
from spmd.rows.permutation import example_seeds, permute
from spmd.rows.schedule import Schedule
from spmd.rows.shares import MeshMap, Shares, rows_of
from tests.tpu import devices_of

seeds = st.integers(0, 2**70)


@pytest.mark.parametrize(
    ("length", "seed", "epoch", "first"),
    [
        (10, 0, 0, [2, 7, 8, 1, 0, 6, 4, 3, 5, 9]),
        (10, 0, 1, [3, 9, 5, 4, 6, 7, 8, 1, 2, 0]),
        (1001, 42, 0, [82, 286, 839, 637, 416, 102, 185, 910]),
        (10**10, 2**64 + 1, 3, [7702958947, 9618262211, 3812850452, 4358835338]),
    ],
)
def test_the_order_of_a_seed_never_changes(length, seed, epoch, first):
    """Checkpoints depend on these numbers. If this fails, fix the code and not the test."""
    assert permute(np.arange(len(first)), length, seed, epoch).tolist() == first


def test_the_seed_of_an_example_never_changes():
    assert example_seeds(np.array([0, 1, 10**10]), 7, 2) == [2745101017, 2021356816, 3578536749]


@given(st.integers(1, 3000), seeds, st.integers(0, 10**6))
def test_a_shuffle_holds_every_example_once(length, seed, epoch):
    assert sorted(permute(np.arange(length), length, seed, epoch)) == list(range(length))


@given(st.integers(1000, 2**63 - 1), seeds)
def test_a_huge_shuffle_stays_in_range_and_does_not_collide(length, seed):
    examples = permute(length - 1 - np.arange(1000), length, seed, 0).tolist()
    assert len(set(examples)) == 1000
    assert 0 <= min(examples) <= max(examples) < length


def test_any_example_is_as_likely_as_another_at_any_position():
    counts = np.zeros((10, 10))
    for seed in range(1000):
        counts[np.arange(10), permute(np.arange(10), 10, seed, 0)] += 1
    # Chi-squared with 81 degrees of freedom exceeds this once in a thousand.
    assert ((counts - 100) ** 2 / 100).sum() < 126


def test_neighbouring_rows_and_epochs_are_unrelated():
    first, second = (permute(np.arange(100_000), 100_000, 0, epoch) for epoch in (0, 1))
    for a, b in ((first, second), (first[1:], first[:-1]), (first, np.arange(100_000))):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.015


@given(st.integers(1, 200), st.integers(1, 40), st.booleans(), st.integers(0, 30))
def test_a_late_start_continues_the_same_epochs(length, batch_size, shuffle, start):
    schedule, rows = Schedule(length, batch_size, shuffle, 1, "pad"), np.arange(batch_size)
    stop = 3 * schedule.steps_per_epoch
    plans = list(schedule.plans(rows, 0, stop))
    for epoch in range(3):
        seen = np.concatenate([plan.examples for plan in plans if plan.epoch == epoch])
        assert sorted(seen) == list(range(length))
    late = [(plan.step, plan.examples.tolist()) for plan in schedule.plans(rows, start, stop)]
    assert late == [(step, plan.examples.tolist()) for step, plan in enumerate(plans)][start:]


@st.composite
def meshes(draw):
    """A mesh whose devices are dealt to processes in any way, and some batch axes in any order."""
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    size, names = int(np.prod(shape)), tuple("abc"[: len(shape)])
    owners = np.array(draw(st.permutations(range(size)))) // draw(st.integers(1, 4))
    axes = draw(st.permutations(names))[: draw(st.integers(0, len(names)))]
    return MeshMap(names, np.arange(size).reshape(shape), owners.reshape(shape)), axes


@given(meshes(), st.integers(1, 100), seeds)
def test_the_processes_rows_add_up_to_the_same_batch_on_any_mesh(mesh_and_axes, length, seed):
    mesh, axes = mesh_and_axes
    size = 2 * mesh.parts(axes)
    schedule = Schedule(length, size, True, seed, "pad")
    step = schedule.steps_per_epoch - 1
    batch = {}
    for process in np.unique(mesh.processes):
        rows = rows_of(Shares(mesh, axes, process).held, 2)
        for row, example in zip(
            rows, next(schedule.plans(rows, step, None)).examples, strict=False
        ):
            assert batch.setdefault(row, example) == example
    assert batch == dict(enumerate(permute(np.arange(step * size, length), length, seed, 0)))


@given(meshes())
def test_data_shards_are_equal_disjoint_and_cover_what_each_process_holds(mesh_and_axes):
    mesh, axes = mesh_and_axes
    shards, counts = {}, set()
    for process in np.unique(mesh.processes):
        shares = Shares(mesh, axes, process)
        index, count, blocks = shares.data_shard()
        counts.add(count)
        assert shards.setdefault(index, blocks) == blocks
        assert set(shares.held) <= set(blocks)
        assert len(blocks) * count == shares.count
    assert counts == {len(shards)}
    assert sorted(itertools.chain(*shards.values())) == list(range(mesh.parts(axes)))


@pytest.mark.parametrize("name", ["v3-32", "v4-32", "v5e-32", "tpu7x-32"])
def test_on_real_slices_a_process_reads_just_the_rows_that_jax_gives_its_devices(name):
    devices = devices_of(name)
    # The hardware numbers the processes, in no particular order.
    renumbered = np.random.default_rng(0).permutation(devices[-1].process_index + 1)
    for shape in shapes_of(len(devices)):
        mesh = make_mesh(axes_of(shape), devices=devices)
        owners = renumbered[np.vectorize(lambda device: device.process_index)(mesh.devices)]
        for axes in (mesh.axis_names[:1], mesh.axis_names[::-1][:2]):
            held = {process: set() for process in renumbered}
            for device, [rows] in NamedSharding(mesh, P(axes)).devices_indices_map((64,)).items():
                held[renumbered[device.process_index]].update(range(64)[rows])
            for process, rows in held.items():
                shares = Shares(MeshMap(mesh.axis_names, mesh.device_ids, owners), axes, process)
                assert rows_of(shares.held, shares.block_size(64)).tolist() == sorted(rows)
                assert shares.data_shard()[1] == 64 // len(rows)
