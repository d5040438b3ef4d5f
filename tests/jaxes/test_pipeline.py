"""A pipeline rests on how `vmap`, `shard_map` and the compiler combine, which releases change."""

import pytest

from tests.jaxes.test_releases import python_of
from tests.runtime.pipeline.test_pipeline import assert_pass


@pytest.mark.parametrize("release", ["oldest", "newest"])
def test_a_pipeline_gives_the_plain_results_and_sends_only_activations(release):
    assert_pass(python_of(release), "results", "programs")
