"""One process with four CPU devices, on torch_xla as it comes. Run with .venv-torch's pytest."""

import os

import pytest

from tests.runtime.own_loop import own_loop  # noqa: F401

os.environ |= {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "4"}


@pytest.fixture(scope="session")
def mesh():
    from spmd.torch import make_mesh

    return make_mesh({"data": 2, "model": 2})
