"""Reuse of compiled programs rests on private names, so it is run on other releases too."""

import pytest

from tests.jaxes.test_releases import python_of
from tests.local.test_programs import check_reuse


@pytest.mark.parametrize("release", ["oldest", "newest"])
def test_programs_are_reused_and_give_the_same_bits(run, release):
    check_reuse(run, python_of(release))
