"""Hosts with a real sshd, new for each test. tests/sshhosts says what they can do."""

import contextlib

import pytest

from tests.ssh.user import User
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


@pytest.fixture
def make_user(make_rig):
    return lambda hosts, **options: User(make_rig(hosts, **options))


@pytest.fixture
def user(make_user):
    return make_user(2)
