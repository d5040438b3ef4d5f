"""A fixture for the tests that train in pytest's own process."""

import pytest

from spmd.loop import current
from spmd.loop.reporting import Reporter


@pytest.fixture(autouse=True)
def own_loop(monkeypatch):
    """A process's loop remembers its last Loader, which must not be an earlier test's."""
    loop = current._ProcessLoop(Reporter({}))
    monkeypatch.setattr(current, "_LOOP", loop)
    yield
    loop.end_passes()
