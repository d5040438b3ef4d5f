"""What the manual's pages show, for the tests that follow them."""

import re

import yaml

from tests.testcluster.layout import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def manifest_on(page, kind="SPMDJob"):
    [found] = [one for one in map(yaml.safe_load, blocks(page, "yaml")) if one.get("kind") == kind]
    return found


def added_variables(page):
    """The `env` of each block that shows only that part of a job."""
    parts = (one for one in map(yaml.safe_load, blocks(page, "yaml")) if "kind" not in one)
    return [part["spec"]["env"] for part in parts]
