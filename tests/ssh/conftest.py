"""Hosts with a real sshd, new for each test. tests/sshhosts says what they can do."""

import contextlib

import pytest

from tests.sshhosts import Rig, obstacle


@pytest.fixture
def make_rig():
    if reason := obstacle():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        yield lambda hosts, **options: stack.enter_context(Rig(hosts, **options))


@pytest.fixture
def rig(make_rig):
    return make_rig(2)
