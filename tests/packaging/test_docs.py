"""What the docs and examples show is valid."""

import ast
import functools
import re
import shlex
import textwrap

import pytest
import yaml
from typer.main import get_command

from spmdjob.cli.main import app
from spmdjob.manifest.loading import load_job
from tests.jobs import manifest
from tests.testcluster.layout import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tests/*/README.md")])
EXAMPLES = sorted(ROOT.glob("examples/**/*.yaml"))


def name_of(path):
    return str(path.relative_to(ROOT))


def yaml_in(path):
    """An example's whole text, or a page's YAML and JSON blocks and here-documents."""
    text = path.read_text()
    if path.suffix == ".yaml":
        return [text]
    blocks = re.findall(r"```(?:yaml|json)\n(.*?)```", text, re.DOTALL)
    blocks += re.findall(r"<<'?EOF'?\n(apiVersion:.*?)\nEOF", text, re.DOTALL)
    return [textwrap.dedent(block) for block in blocks]


def jobs_in(path):
    """A block that has only `metadata` or `spec` shows part of a job, and is given the rest."""
    for document in (d for text in yaml_in(path) for d in yaml.safe_load_all(text)):
        if not isinstance(document, dict):
            continue
        if document.get("kind") == "SPMDJob":
            yield document
        elif document and set(document) <= {"metadata", "spec"}:
            whole = manifest()
            yield whole | {key: whole[key] | part for key, part in document.items()}


@pytest.mark.parametrize("path", PAGES + EXAMPLES, ids=name_of)
def test_every_job_that_is_shown_is_valid(path):
    jobs = [load_job(job) for job in jobs_in(path)]
    shown = re.findall(r"^ *kind: SPMDJob$", path.read_text(), re.MULTILINE)
    assert len(jobs) >= len(shown), "a job is in a kind of block that is not checked"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(("package", "page"), [("jax", "jax.md"), ("torch", "pytorch.md")])
def test_a_guide_lists_just_the_names_that_its_package_exports(package, page):
    source = (ROOT / "runtime/src/spmd" / package / "__init__.py").read_text()
    exported = ast.literal_eval(source.partition("__all__ = ")[2])
    listed = re.search(r"The public names are (.*?)\.\s", (ROOT / "docs" / page).read_text(), re.S)
    assert sorted(re.findall(r"`(\w+)`", listed[1])) == sorted(exported)


def test_every_command_that_is_shown_parses():
    blocks = (b for page in PAGES for b in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S))
    shown = [line for block in blocks for line in re.findall(r"^spmdjob (.*)", block, re.MULTILINE)]
    assert len(shown) > 15
    for verb, *arguments in (shlex.split(line, comments=True) for line in shown):
        get_command(app).commands[verb].make_context(verb, arguments)


@functools.cache
def strings_in_the_source():
    """A host's own reasons, such as CannotRun, reach the operator from its supervisor."""
    files = [*ROOT.glob("operator/src/**/*.py"), *ROOT.glob("runtime/src/spmd_supervisor/**/*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    return {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}


def reason_rows(page):
    """The cells of each row of the tables whose first column is Reason."""
    text = (ROOT / "docs" / page).read_text()
    tables = re.findall(r"^\| Reason \|.*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [row.strip("| ").split(" | ") for table in tables for row in table.splitlines()]


@pytest.mark.parametrize("page", ["troubleshooting.md", "failures.md"])
def test_the_reasons_that_a_page_names_exist(page):
    named = {name for cells in reason_rows(page) for name in re.findall(r"`(\w+)`", cells[0])}
    assert len(named) > 10
    assert not named - strings_in_the_source()


def test_the_messages_that_troubleshooting_quotes_for_a_reason_exist():
    quoted = [q for cells in reason_rows("troubleshooting.md") for q in cells[1].split("`")[1::2]]
    phrases = [words for words in quoted if " " in words]
    assert len(phrases) > 10
    source = "\n".join(strings_in_the_source())
    assert not [words for words in phrases if words not in source]


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]*)", (ROOT / "README.md").read_text()))
    assert not {name_of(page) for page in ROOT.glob("docs/*.md")} - linked
