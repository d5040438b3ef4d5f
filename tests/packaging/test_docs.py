"""What the docs and examples show is valid."""

import re

import pytest
import yaml

from spmdjob.api.job import SPMDJob
from spmdjob.gang.manifests import spec_problem
from tests.testcluster.layout import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def manifests():
    for path in sorted(ROOT.glob("examples/*/*.yaml")):
        yield pytest.param(path.read_text(), id=str(path.relative_to(ROOT)))
    for page in PAGES:
        for block in re.findall(
            r"```yaml\n(apiVersion: spmdjob.*?)```", page.read_text(), re.DOTALL
        ):
            yield pytest.param(block, id=page.name)


@pytest.mark.parametrize("text", list(manifests()))
def test_a_manifest_is_valid(text):
    assert spec_problem(SPMDJob.from_manifest(yaml.safe_load(text))) is None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
