"""Reuse of compiled programs rests on private names, so it is run on the newest release too."""

from tests.jaxes.test_releases import python_of
from tests.local.test_programs import check_reuse


def test_programs_are_reused_and_give_the_same_bits(run):
    check_reuse(run, python_of("newest"))
