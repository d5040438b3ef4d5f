import pytest
from hypothesis import settings

from tests.runtime.own_loop import own_loop  # noqa: F401

settings.register_profile("runtime", derandomize=True, database=None, deadline=None)
settings.load_profile("runtime")


@pytest.fixture
def mesh():
    """One device, in this process."""
    import jax

    from spmd.jax import make_mesh

    return make_mesh({"data": 1, "model": 1}, devices=jax.devices()[:1])
