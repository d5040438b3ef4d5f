"""What was written against a release still finds its names. PyTorch's: tests/pytorch/inside."""

from tests.stored import every_sample, surface


@every_sample("names.txt")
def test_every_released_name_is_still_there(sample):
    assert surface.lost(sample, surface.names()) == []
