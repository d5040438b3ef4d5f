"""Columns that stay on the host, gathered results, and steps that are listed or skipped."""

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.jax import Loader, ReadError, feed, gather
from spmd.rows.skipping import Skipped

TEXTS = ["", "één", "two\0", "3", "four", "五", "six"]
COLUMNS = {"x": np.arange(7, dtype=np.int32), "text": TEXTS}
EXAMPLES = [{"x": x, "text": text} for x, text in zip(*COLUMNS.values(), strict=True)]
SOURCES = {
    "columns": lambda: COLUMNS,
    "objects": lambda: COLUMNS | {"text": np.array(TEXTS, object)},
    "examples": lambda: EXAMPLES,
    "Hugging Face": lambda: datasets.Dataset.from_dict(COLUMNS),
}


@pytest.mark.parametrize("options", [{}, {"readers": 2}, {"transform": lambda row, _: row}])
@pytest.mark.parametrize("source", SOURCES)
def test_text_stays_beside_its_row_with_none_on_padding(source, options, mesh):
    steps = list(Loader(SOURCES[source](), mesh, 4, **options))
    assert [data["text"].tolist() for _, data, _ in steps] == [TEXTS[:4], [*TEXTS[4:], None]]
    assert steps[1].data["x"].tolist() == [4, 5, 6, 0]


@pytest.mark.parametrize("column", [list, tuple, np.array])
def test_a_stream_s_text_passes_in_any_container(column, mesh):
    [(_, data, _)] = feed([(np.arange(2), column(["a", "bc"]))], mesh, batch_size=3)
    assert data[1].tolist() == ["a", "bc", None]


def test_named_columns_keep_values_that_no_device_could(mesh):
    extra = [{"id": 2**62 + i, "answers": ["a"] * i, "meta": {"k": i or None}} for i in range(7)]
    examples = [{"x": i, **more} for i, more in enumerate(extra)]
    columns = {name: [row[name] for row in examples] for name in examples[0]}
    names = list(extra[0])
    for steps in (
        Loader(examples, mesh, 4, shuffle=True, on_host=names),
        Loader(columns | {"id": np.array(columns["id"])}, mesh, 4, on_host=names),
        feed([columns], mesh, on_host=names),
    ):
        results = gather(lambda data: data, steps)
        assert {name: column.tolist() for name, column in results.items()} == columns


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        (EXAMPLES, {"on_host": "id"}, r"on_host names 'id', but there is only data\['text'\]"),
        ([{"x": 1, "note": None}], {}, r"data\['note'\] holds NoneType.*name it in on_host"),
        (TEXTS, {}, "holds str, which stays on the host, and there is no array"),
        (EXAMPLES, {"skip": [-1]}, "a step in skip is -1"),
        (EXAMPLES, {"skip": "4-7"}, "a step in skip is '4-7'"),
    ],
)
def test_bad_columns_and_steps_are_refused_by_name(examples, options, message, mesh):
    with pytest.raises(ValueError, match=message):
        list(Loader(examples, mesh, 4, **options))


def test_one_text_for_a_whole_batch_is_not_taken_for_its_rows(mesh):
    with pytest.raises(ReadError, match=r"same number of rows first, but data\['name'\] is \[\]"):
        list(feed([{"x": np.ones(2), "name": "ab"}], mesh))


def test_results_come_in_the_dataset_s_order_without_padding(mesh):
    def evaluate(data):
        loud = [text and text.upper() for text in data["text"]]
        return data["x"][:, None] * np.array([1, 2]), {"text": data["text"], "loud": loud}

    loader = Loader(COLUMNS, mesh, 3, shuffle=True)
    numbers, words = gather(evaluate, (step for step in loader))
    assert numbers.tolist() == [[i, 2 * i] for i in range(7)]
    assert words["text"].tolist() == TEXTS
    assert words["loud"].tolist() == [text.upper() for text in TEXTS]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda steps: gather(lambda data: {"loss": data["x"].sum()}, steps),
            r"\['loss'\] is \[\]",
        ),
        (lambda steps: gather(lambda data: data["x"][:2], steps), r"is \[2\].*has 4 rows"),
        (lambda steps: gather(steps, len), "was given a Loader first"),
        (lambda steps: gather(len, enumerate(steps)), "was handed a tuple"),
        (lambda steps: gather(len, []), "no steps"),
        (lambda steps: gather(lambda _: [object()] * 4, steps), "cannot be sent"),
    ],
)
def test_what_cannot_be_gathered_is_refused_by_name(call, message, mesh):
    with pytest.raises((ValueError, TypeError), match=message):
        call(Loader(COLUMNS, mesh, 4))


def test_a_step_s_examples_are_listed_without_reading_them(mesh):
    loader = Loader(range(10), mesh, 4, shuffle=True, epochs=2)
    for step, data, mask in loader:
        assert loader.examples_at(step) == np.asarray(data)[np.asarray(mask)].tolist()
    with pytest.raises(ValueError, match="step is 6, but this Loader's last is 5"):
        loader.examples_at(6)


def test_skipped_steps_are_not_read_and_the_others_keep_their_batches(mesh):
    def fail_on_a_bad_one(example, _):
        assert example not in plain.examples_at(0) + plain.examples_at(3)
        return example

    plain = Loader(range(24), mesh, 4, shuffle=True)
    loader = Loader(
        range(24), mesh, 4, shuffle=True, skip=[0, range(3, 5)], transform=fail_on_a_bad_one
    )
    assert len(loader) == 3
    seen = {step: data.tolist() for step, data, _ in loader}
    assert seen == {step: plain.examples_at(step) for step in (1, 2, 5)}
    assert list(Loader(range(8), mesh, 4, skip=range(10**12))) == []


steps = st.integers(0, 20)


@given(st.lists(steps | st.builds(range, steps, steps, st.integers(1, 2))), steps, steps)
def test_the_steps_that_are_left_are_those_not_named(skip, start, stop):
    named = {step for entry in skip for step in (entry if isinstance(entry, range) else [entry])}
    left = [step for run in Skipped(skip).others(start, stop) for step in range(*run)]
    assert left == [step for step in range(start, stop) if step not in named]
    assert {step for step in range(25) if step in Skipped(skip)} == named
