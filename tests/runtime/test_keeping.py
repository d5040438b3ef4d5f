"""When a JAX Checkpointer saves, what it keeps and where it goes back to, and the rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from spmd.checkpoints import finite, notes
from spmd.checkpoints.finite import ALL_NAN, FINITE, INFINITE, NAN, Block
from spmd.checkpoints.notes import Notes
from spmd.checkpoints.retention import Retention
from spmd.jax import Checkpointer, _finite
from tests.runtime.keeping_claims import KeepingClaims
from tests.runtime.test_checkpoint_leaves import on_mesh


class TestJax(KeepingClaims):
    Checkpointer = Checkpointer

    def array(self, values, dtype):
        return on_mesh(np.asarray(values, jnp.dtype(dtype)))


def level(array):
    return finite.levels_of([Block("x", array.dtype.name, array)])["x"]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_bit_pattern_of_a_small_float_is_told_apart(name):
    dtype = jnp.dtype(name)
    values = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    assert level(values[np.isfinite(values)]) == FINITE
    assert level(values[np.isnan(values)]) == ALL_NAN
    for value in values[~np.isfinite(values)]:
        assert level(np.array([1, value, -1], dtype)) == (NAN if np.isnan(value) else INFINITE)


@pytest.mark.parametrize("dtype", ["f4", "f8", ">f4", "c8", "c16"])
def test_wide_floats_are_told_apart_in_any_layout(dtype):
    most = np.finfo(dtype).max
    for value, expected in [(most, FINITE), (np.inf, INFINITE), (np.nan, NAN)]:
        for signed in (value, -value):
            assert level(np.array([[1, 2], [signed, 3]], dtype).T[:1]) == expected
            assert level(np.array(signed, dtype)) == expected


def test_the_way_for_accelerators_finds_what_the_host_s_way_does(monkeypatch):
    rows = [[1, 2], [1, -np.inf], [np.nan, np.inf], [np.nan, np.nan]]
    state = [on_mesh(np.array(row, jnp.bfloat16)) for row in rows]
    state += [jax.random.key(0), jax.ShapeDtypeStruct((2,), "f"), np.inf]
    expected = {"0": FINITE, "1": INFINITE, "2": NAN, "3": ALL_NAN}
    assert _finite.JaxSurveyor().of_state(state) == expected
    monkeypatch.setattr(_finite, "is_on_an_accelerator", lambda _: True)
    assert _finite.JaxSurveyor().of_state(state) == expected


BAD = Notes(finite=False)


@pytest.mark.parametrize(
    ("retention", "noted", "kept"),
    [
        (Retention(2), [Notes()] * 4, {2, 3}),
        (Retention(1), [Notes(), Notes(), BAD, BAD], {1, 3}),
        (Retention(2), [Notes(), BAD, Notes()], {0, 2}),
        (Retention(1, keep_every=2), [Notes()] * 5, {1, 3, 4}),
        (Retention(1, keep_best=2), [Notes(m) for m in (3.0, 1.0, 2.0, 2.0, None)], {1, 2, 4}),
        (Retention(1), [Notes(m, "max") for m in (3.0, 3.0, 1.0)], {0, 2}),
        (Retention(1, keep_best=0), [Notes(1.0), Notes(2.0)], {1}),
    ],
)
def test_what_is_kept(retention, noted, kept):
    assert retention.kept(dict(enumerate(noted))) == kept


def test_notes_that_are_garbled_or_of_a_later_release_are_read_as_far_as_they_can_be():
    assert {notes.decode(text) for text in (b"", b"\xff", b"3", b"[1]")} == {Notes()}
    assert notes.decode(b'{"metric": "x", "finite": false, "new": 1}') == BAD
