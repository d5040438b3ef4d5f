import re

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from spmd.layout.axes import Axis, encode_axes, fit_axes, requested_axes


def refusal(sizes, devices, slices=1):
    try:
        fit_axes([Axis(f"a{i}", size) for i, size in enumerate(sizes)], devices, slices)
    except ValueError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("sizes", "devices", "suggested"),
    [
        ((3, 4), 16, "as in a0=4 x a1=4 or a0=2 x a1=8"),
        ((-1, 3), 16, "as in a0=4 x a1=4 or a0=8 x a1=2"),
        ((8,), 4, "as in a0=4"),
        ((-1, 7), 2**61 - 1, f"as in a0={2**61 - 1} x a1=1"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_the_nearest_that_do(sizes, devices, suggested):
    assert suggested in refusal(sizes, devices)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 300), st.integers(1, 6))
def test_every_suggested_mesh_fits(sizes, per_slice, slices):
    message = refusal(sizes, per_slice * slices, slices)
    assume(message)
    for suggestion in message.split("as in ")[1].split(" or "):
        suggested = map(int, re.findall(r"=(\d+)", suggestion))
        assert refusal(suggested, per_slice * slices, slices) is None


def test_axes_come_from_the_call_then_the_manifest_then_the_default():
    manifest = (Axis("fsdp", -1), Axis("stage", 2, slices=2))
    environ = {"SPMD_MESH": encode_axes(manifest)}
    assert fit_axes(requested_axes({"x": np.int64(4)}, environ), 4)[0].size == 4
    assert requested_axes(None, environ) == manifest
    assert requested_axes(None, {}) == (Axis("data", -1),)


def test_a_bare_shape_is_refused_with_the_form_to_use():
    with pytest.raises(TypeError, match="use a dict like"):
        requested_axes((2, 4), {})
