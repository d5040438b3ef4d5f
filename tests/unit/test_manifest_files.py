"""Manifests as people save them, through `spmdjob render`."""

import json
import subprocess

import pytest
import yaml
from jsonschema import Draft7Validator

from spmdjob.errors import Invalid
from spmdjob.manifest.loading import load_job
from tests.jobs import BAD, GOOD
from tests.testcluster.layout import ROOT

CLEAN = """\
apiVersion: spmdjob.dev/v1alpha1
kind: SPMDJob
metadata: {name: job}
spec:
  accelerator: v5e-16
  image: example
  command: [python, é.py, 2026-01-01]
"""
AS_DATA = yaml.safe_load(CLEAN.replace("2026-01-01", "'2026-01-01'"))
PRINTED = {
    "name": "job",
    "uid": "1",
    "resourceVersion": "2",
    "creationTimestamp": "2026-01-01T00:00:00Z",
    "managedFields": [{}],
    "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "{}"},
}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(content):
        (tmp_path / "job.yaml").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return load_job("job.yaml")

    monkeypatch.chdir(tmp_path)
    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        json.dumps(AS_DATA, indent="\t"),
        f"# note\n---\nkind: ConfigMap\n---\n{CLEAN}---\n",
        CLEAN.replace("  image: example", "  <<: {image: example}"),
        CLEAN + "status: {phase: Failed}\n",
        json.dumps(AS_DATA, indent="\t").encode("utf-16"),
        yaml.safe_dump({"kind": "List", "items": [AS_DATA | {"metadata": PRINTED}]}),
    ],
    ids=["CRLF", "BOM", "UTF-16", "JSON", "documents", "merge", "status", "UTF-16 JSON", "get"],
)
def test_every_spelling_gives_the_same_job(load, content):
    assert load(content) == load(CLEAN)
    assert load(content).spec.command == ["python", "é.py", "2026-01-01"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN + "  slice: 2\n", "job.yaml:8: spec.slice: unknown field; did you mean slices?"),
        (CLEAN + "  image: b\n", "job.yaml:8: image is already set on line 6"),
        (CLEAN + "\tslices: 2\n", "job.yaml:8: not valid YAML"),
        (
            CLEAN + "  slices: two\n",
            "job.yaml:8: spec.slices: should be a valid integer, not 'two'",
        ),
        (CLEAN.replace("é.py", "100"), "job.yaml:7: spec.command[1]: must be text"),
        (CLEAN + "  mesh: {data: 16}\n", "must be a list, since order matters"),
        (CLEAN + "  mesh: [{name: a, size: 5}]\n", "needs 5 devices, but the job has 16"),
        (CLEAN.replace("  image: example\n", ""), "job.yaml:4: spec.image: is required"),
        (CLEAN.replace("example", "{{ .image }}"), "job.yaml:6: a key must be plain text"),
        (CLEAN + "  template: {spec: {hostname: a}}\n", "job.yaml:8: template.spec.hostname can"),
        (CLEAN + "slices: 2\n", "job.yaml:8: slices: belongs under spec"),
        (CLEAN.replace("job}", "job, lables: {}}"), "3: metadata.lables: unknown field; did you"),
        (CLEAN + "  template: {metadata: {labels: {on: a}}}\n", "one of its keys as true"),
        (CLEAN + "  template: {spec: {priority: .inf}}\n", "8: spec.template.spec.priority: inf"),
        (CLEAN + "  env: {A: b}\n", "job.yaml:8: spec.env: must be a list, as in a container"),
        (CLEAN.replace("SPMDJob", "JobSet"), "no document with `kind: SPMDJob`; it has JobSet"),
        (f"{CLEAN}---\n{CLEAN}", "holds 2 SPMDJobs"),
        (CLEAN.replace("é.py", '"a\\0"'), "cannot hold a NUL"),
        ("", "it has none"),
        (CLEAN.encode("latin-1"), "save it as UTF-8"),
        (BOMB, "once its aliases are expanded"),
        ("a: &a [*a]", "once its aliases are expanded"),
        (f"[{'1,' * 2**20}]", "it has over 100000 values"),
        (CLEAN + "  suspend: !!bool maybe\n", "does not fit its !!tag"),
        (CLEAN + "  slices: !!int ''\n", "does not fit its !!tag"),
        ("[" * 5000, "not valid YAML"),
        ("#" * 2**22, "larger than 3 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 80 else "",
)
def test_a_wrong_file_is_refused_with_the_line_and_the_fix(load, content, words):
    with pytest.raises(Invalid) as refusal:
        load(content)
    assert words in str(refusal.value)


def test_json_may_spell_a_character_as_two_escapes(load):
    spec = AS_DATA["spec"] | {"command": ["echo", "\N{ROCKET}"]}
    assert load(json.dumps(AS_DATA | {"spec": spec})).spec.command == spec["command"]


def test_objects_that_will_not_be_applied_are_named(tmp_path):
    (tmp_path / "job.yaml").write_text(f"kind: ConfigMap\n---\n{CLEAN}")
    assert "also holds ConfigMap" in spmdjob("render", tmp_path / "job.yaml").stderr


SCHEMA = Draft7Validator(json.loads((ROOT / "docs/spmdjob.schema.json").read_text()))


@pytest.mark.parametrize("name", GOOD)
def test_the_editors_schema_takes_a_good_job(name):
    SCHEMA.validate(GOOD[name])


@pytest.mark.parametrize(
    "name", ["a misspelt field", "text for a number", "no image", "a mesh as a map", "no slices"]
)
def test_the_editors_schema_marks_a_wrong_field(name):
    assert not SCHEMA.is_valid(BAD[name][0])


def spmdjob(*arguments):
    command = ["spmdjob", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_render_prints_the_same_objects_each_time():
    first, second = (spmdjob("render", "examples/lm/job.yaml").stdout for _ in range(2))
    assert first == second
    names = [manifest["metadata"]["name"] for manifest in yaml.safe_load_all(first)]
    assert names == ["lm", "lm-00000000", "lm-00000000-slice-0", *(f"lm-0-{n}" for n in range(4))]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["render", "absent.yaml"], "cannot read absent.yaml: No such file"),
        (["run", "examples", "--local"], "cannot read examples: Is a directory"),
        (["run", "examples/lm/job.yaml", "--slices", "2"], "need --local"),
        (["run", "examples/lm/job.yaml", "--local", "--hosts", "0"], "--hosts"),
    ],
)
def test_wrong_usage_exits_2_with_no_traceback(arguments, words):
    result = spmdjob(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
    assert "Traceback" not in result.stderr
