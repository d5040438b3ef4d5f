"""Listing, reading and starting from checkpoints, in one process. See ../pytorch for several."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from spmd.checkpoints.listing import LeafInfo
from spmd.checkpoints.matching import match, request_of
from spmd.jax import Checkpointer, list_checkpoints, load_from, read_checkpoint
from tests.runtime.stores import OnDisk
from tests.stored import every_sample

THERE = "model.body.w model.body.b model.head.w model.header adam.mu.head.w step"


def matched(here, part=None, fresh=(), rename=None):
    def leaves(names):
        return {n.rstrip("!"): LeafInfo((2 + n.endswith("!"),), "float32") for n in names.split()}

    return match(leaves(here), leaves(THERE), request_of(part, fresh, rename), "the source")


@pytest.mark.parametrize(
    ("arguments", "sources", "left_over"),
    [
        (["step"], ["step"], []),
        (["w b", "model.body"], ["model.body.w", "model.body.b"], []),
        (["w", "model.body"], ["model.body.w"], ["model.body.b"]),
        (
            ["body.w body.b head.w! header", "model", "head"],
            [*THERE.split()[:2], "model.header"],
            [],
        ),
        (["step model.head.w! adam.mu.head.w!", None, "*.head"], ["step"], []),
        (["old.w old.b", "model.body", (), {"old": ""}], ["model.body.w", "model.body.b"], []),
        (["a.w a.x", "model.body", (), {"a": "", "a.x": "b"}], THERE.split()[:2], []),
    ],
)
def test_each_leaf_is_found_by_its_name(arguments, sources, left_over):
    found = matched(*arguments)
    assert (list(found.sources.values()), found.left_over) == (sources, left_over)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["w", "modle"], "part is 'modle', but the source has .* Did you mean 'model'"),
        (["w", "body"], "Did you mean 'model.body'"),
        (["body.w"], "body.w is missing there. There, it has the parts model, adam, step"),
        (["head.w!", "model"], r"head.w is float32\[2\] there and float32\[3\] here"),
        (["head.w header!", "model", "head"], "header is float32"),
        (["body.w head.w", "model", "haed"], "fresh has 'haed', .* Did you mean 'head'"),
        (["body.w", "model", (), {"bdy": "head"}], "rename has 'bdy'"),
        (["body.w", "model", (), {"body": "trunk"}], "body.w is missing there"),
        (["body.w", "model", "*"], "nothing is left to load"),
        (["body.w", "model", True], "fresh has True"),
    ],
)
def test_a_mistyped_name_is_an_error_and_never_leaves_a_leaf_as_it_was(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        matched(*arguments)


@every_sample("jax")
def test_a_released_checkpoint_is_listed_read_and_loaded_without_a_write(sample, tmp_path):
    source = shutil.copytree(sample, tmp_path / "source")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    (checkpoint,) = list_checkpoints(source)
    assert (checkpoint.step, checkpoint.path) == (3, str(source / "3"))
    assert checkpoint.leaves == {
        "count": ((), "int"),
        "half": ((2,), "bfloat16"),
        "key": ((2,), "uint32"),
        "losses.0": ((2,), "float64"),
        "losses.1": ((), "float"),
        "weights": ((4, 2), "float32"),
    }
    whole = read_checkpoint(source)
    assert (whole["count"], type(whole["count"]), whole["losses"][1]) == (4, int, 0.25)
    assert read_checkpoint(source, step=3, part="weights")[0].tolist() == [17, 8.5]

    initial = {"w": jnp.zeros((4, 2)), "half": jnp.zeros(2), "key": jax.random.key(0), "new": 7}
    initial["average"] = jax.ShapeDtypeStruct((4, 2), jnp.float32)
    state = load_from(source, initial, fresh="new", rename={"w": "weights", "average": "weights"})
    assert state["w"].tolist() == state["average"].tolist() == whole["weights"].tolist()
    assert (state["half"].tolist(), state["half"].dtype) == ([1.5, 1.5], jnp.float32)
    assert (state["key"], state["new"]) == (jax.random.key(5), 7)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its odd keys make it a checkpoint of the flat kind."""
    odd = {"a.b": 1, "a": {"b": 2}, "it's ]": {3: "text", 5: b"\0"}, "big": 1 << 70, "none": None}
    with Checkpointer(folder := tmp_path_factory.mktemp("source"), every=1) as checkpoints:
        for step in (0, 1):
            checkpoints.save(step, {"w": np.full(2, step + 0.1, np.float32), "odd": odd})
    OnDisk(folder).put("2024/report.txt", b"")
    return folder


def test_any_keys_and_plain_values_come_back(source):
    odd = {"a.b": 1, "a": {"b": 2}, "it's ]": {3: "text", 5: b"\0"}, "big": 1 << 70, "none": None}
    assert read_checkpoint(source, part="odd") == odd
    assert load_from(source, {"odd": jax.tree.map(lambda _: 0, odd)}) == {"odd": odd}
    assert list_checkpoints(source)[0].leaves["odd.it's ].3"] == ((), "str")


def test_the_latest_step_is_taken_unless_one_is_named(source):
    assert [checkpoint.step for checkpoint in list_checkpoints(source)] == [0, 1]
    assert load_from(source, np.zeros(2), part="w")[0] == np.float32(1.1)
    assert load_from(source, np.zeros(2), part="w", step=0)[0] == np.float32(0.1)


def test_a_cast_that_changes_values_must_be_allowed(source):
    with pytest.raises(
        ValueError, match=r"cast w from float32 to bfloat16.*load_from\(\) allow_cast"
    ):
        load_from(source, {"w": jnp.zeros(2, jnp.bfloat16)})
    state = load_from(source, {"w": jnp.zeros(2, jnp.bfloat16)}, allow_cast=True)
    assert state["w"][0] == jnp.bfloat16(1.1)


def test_a_mistyped_source_or_step_is_an_error_and_makes_no_folder(source, monkeypatch):
    monkeypatch.setenv("SPMD_CHECKPOINT_DIR", str(source))
    state = {"w": np.zeros(2)}
    for wrong in (source / "typo", source / "1"):
        with pytest.raises(FileNotFoundError, match=f"{wrong} holds no checkpoint"):
            load_from(wrong, state)
    with pytest.raises(FileNotFoundError, match=r"only steps \[0, 1\], and not step 2024"):
        load_from(source, state, step=2024)
    for unset in ("", None):
        with pytest.raises(ValueError, match=f"source is {unset!r}"):
            load_from(unset, state)
    assert list_checkpoints(source / "typo") == []
    assert not (source / "typo").exists()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_no_older_step_stands_in_for_a_damaged_one_and_listing_reads_no_array(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy")
    with Checkpointer(copy) as checkpoints:
        checkpoints.save(2, {"w": np.random.default_rng(0).random(9999)})
    max(copy.glob("2/state/**/d/*"), key=lambda path: path.stat().st_size).unlink()
    assert list_checkpoints(copy)[-1].leaves == {"w": ((9999,), "float64")}
    with pytest.raises(OSError, match=r"2 is damaged .* one of the others in \[0, 1\]"):
        load_from(copy, {"w": np.zeros(9999)})


def test_loading_over_a_run_that_has_resumed_is_warned_of(source, tmp_path, caplog):
    for is_a_restart in (False, True):
        with Checkpointer(tmp_path) as checkpoints:
            state, start = checkpoints.restore({"w": np.zeros(2)})
            checkpoints.save(start, load_from(source, state))
            assert ("has just resumed at step 1" in caplog.text) == is_a_restart
    caplog.clear()
    load_from(tmp_path, state, step=0)
    assert not caplog.text


def test_the_best_or_the_last_finite_step_is_read_and_a_list_tells_which(tmp_path, caplog):
    with Checkpointer(tmp_path, every=1) as checkpoints:
        for step, (value, metric) in enumerate([(1, 0.5), (2, 0.75), (np.nan, None)]):
            checkpoints.save(step, {"w": np.float32([value])}, metric=metric)
    listed = [(each.step, each.metric, each.finite) for each in list_checkpoints(tmp_path)]
    assert listed == [(0, 0.5, True), (1, 0.75, True), (2, None, False)]
    assert read_checkpoint(tmp_path)["w"] == [2]
    assert f"{tmp_path}/2 has NaN in w, so step 1 is read" in caplog.text
    assert np.isnan(read_checkpoint(tmp_path, step=2)["w"])
    assert load_from(tmp_path, {"w": np.float32([0])}, step="best")["w"] == [1]
    for step in "01":
        shutil.rmtree(tmp_path / step)
    for step, lack in ((None, "none is finite"), ("best", "none has a metric")):
        with pytest.raises(FileNotFoundError, match=rf"only steps \[2\], and {lack}"):
            read_checkpoint(tmp_path, step=step)
