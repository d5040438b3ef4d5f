"""What each release wrote, and the check that nothing of it is lost. See README.md."""

from pathlib import Path

import pytest

_RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))


def every_sample(name):
    """Runs a test once for each release that has this sample, with its path as `sample`."""
    paths = {release.name: release / name for release in _RELEASES if (release / name).exists()}
    assert paths, f"no release has {name}"
    return pytest.mark.parametrize("sample", paths.values(), ids=paths)


def as_far_as(stored, read):
    """`read` without the fields that were added after `stored` was written."""
    if isinstance(stored, dict) and isinstance(read, dict):
        return {key: as_far_as(stored[key], read[key]) for key in stored if key in read}
    if isinstance(stored, list) and isinstance(read, list) and len(stored) == len(read):
        return list(map(as_far_as, stored, read))
    return read
