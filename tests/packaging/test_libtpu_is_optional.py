"""Some package indexes do not serve libtpu, so only the target that is named for it may ask."""

import re
import tomllib

from tests.testcluster.commands import run
from tests.testcluster.layout import ROOT

ASKS_FOR_IT = re.compile(r"libtpu|\[tpu\]|--group tpu")


def test_one_target_asks_for_it():
    targets = re.search(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    plans = {name: run("make", "--dry-run", "--always-make", name, cwd=ROOT) for name in targets}
    assert [name for name, plan in plans.items() if ASKS_FOR_IT.search(plan)] == ["test-libtpu"]


def test_no_extra_and_no_other_group_of_dependencies_does():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    del project["dependency-groups"]["tpu"]
    assert not ASKS_FOR_IT.search(str([project["project"], project["dependency-groups"]]))
    # These hold all that the rest need, however indirectly.
    for pins in ("main.txt", "torch.txt"):
        assert not ASKS_FOR_IT.search((ROOT / "constraints" / pins).read_text())
