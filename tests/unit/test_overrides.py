"""`--set`."""

import copy

import pytest

from spmdjob.errors import Invalid
from spmdjob.manifest.loading import load_job
from tests.jobs import env, manifest, mesh

BASE = manifest(hosts=4, env=env(A="1"), mesh=mesh(data=-1, model=1))


@pytest.mark.parametrize(
    ("key", "value", "changes"),
    [
        ("slices", "2", {"slices": 2}),
        ("spec.image", "1.10", {"image": "1.10"}),
        ("env.A", "1e-4", {"env": env(A="1e-4")}),
        ("env.B", "a: b, #c=d", {"env": env(A="1", B="a: b, #c=d")}),
        ("env.A", 0.1, {"env": env(A="0.1")}),
        ("mesh.model", "2", {"mesh": mesh(data=-1, model=2)}),
        ("command[2]", "007", {"command": ["python", "train.py", "007"]}),
        ("command", "[a, b]", {"command": ["a", "b"]}),
        ("capacity.spot", "true", {"capacity": {"spot": True}}),
        ("env", "null", {"env": []}),
        (
            r"template.spec.nodeSelector.a\.b/c",
            "true",
            {"template": {"spec": {"nodeSelector": {"a.b/c": "true"}}}},
        ),
        (
            "template.spec.containers.main.env.X",
            "1",
            {"template": {"spec": {"containers": [{"name": "main", "env": env(X="1")}]}}},
        ),
    ],
)
def test_a_field_is_set_as_if_it_had_been_written(key, value, changes):
    before = copy.deepcopy(BASE)
    assert load_job(BASE, {key: value}) == load_job(BASE | {"spec": BASE["spec"] | changes})
    assert before == BASE


def test_metadata_is_text_and_a_name_wins_over_generate_name():
    unnamed = BASE | {"metadata": {"generateName": "ci-"}}
    assert load_job(unnamed).name != load_job(unnamed).name
    job = load_job(unnamed, {"metadata.name": "null", "metadata.labels.run": "12"})
    assert (job.name, job.metadata.labels) == ("null", {"run": "12"})
    assert load_job(BASE, {"metadata.generateName": "ci-"}, suffix="x").name == "ci-x"


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("slice", "2", "cannot set slice: unknown field; did you mean slices?"),
        ("restrat.mode", "x", "cannot set restrat.mode: unknown field; did you mean restart?"),
        ("slices", "two", "cannot set slices: should be a valid integer, not 'two'"),
        ("mesh.tensor", "2", "mesh has no entry named tensor; it has data, model"),
        ("mesh.model", "3", "needs a multiple of 3 devices"),
        ("command[5]", "x", "command has only 2 entries"),
        ("image.tag", "x", "image has no tag in it"),
        ("metadata.lables.a", "x", "did you mean labels?"),
        pytest.param("template" + ".a" * 1200, "x", "write a path", id="deep"),
        ("a..b", "x", "write a path"),
        ("command", "[a", "the value of command:1: not valid YAML"),
    ],
)
def test_a_wrong_one_is_refused_with_the_fix(key, value, words):
    with pytest.raises(Invalid) as refusal:
        load_job(BASE, {key: value})
    assert words in str(refusal.value)
