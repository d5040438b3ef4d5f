"""What only libtpu can judge. `make test-libtpu` installs it and runs these."""

import importlib.util

import pytest


@pytest.fixture(autouse=True)
def libtpu():
    if importlib.util.find_spec("libtpu") is None:
        pytest.fail(
            "libtpu is not installed; `make test-libtpu` installs it, on x86-64 Linux", False
        )
