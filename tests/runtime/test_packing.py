"""Packed rows, mixtures of them, and what a resume compares."""

import itertools

import datasets
import grain
import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.jax import Checkpointer, Loader, Packed
from tests.runtime.stream_claims import joined

DOCUMENTS = [[1, 2, 3], [], [4], [5, 6, 7, 8], [9, 10]]


def lists(packed, name):
    return [row[name].tolist() for row in packed]


def test_the_rows_that_documents_give_never_change():
    split, whole = Packed(DOCUMENTS, 3), Packed(DOCUMENTS, 5, split=False)
    assert lists(split, "tokens") == [[1, 2, 3], [4, 5, 6], [7, 8, 9], [10, 0, 0]]
    assert lists(split, "segment_ids") == [[1, 1, 1], [1, 2, 2], [1, 1, 2], [1, 0, 0]]
    assert lists(split, "positions") == [[0, 1, 2], [0, 0, 1], [0, 1, 0], [0, 0, 0]]
    assert lists(whole, "tokens") == [[1, 2, 3, 4, 0], [5, 6, 7, 8, 0], [9, 10, 0, 0, 0]]
    assert lists(whole, "segment_ids") == [[1, 1, 1, 2, 0], [1, 1, 1, 1, 0], [1, 1, 0, 0, 0]]
    assert split.fingerprint == "5 split documents of 10 tokens in rows of 3 (checksum 12b293da)"


@given(st.lists(st.integers(0, 9), min_size=1).filter(any), st.integers(1, 12), st.booleans())
def test_every_token_is_in_one_row_and_a_segment_is_of_one_document(sizes, length, split):
    length = length if split else max(length, *sizes)
    documents = [{"of": np.full(n, i), "at": np.arange(n)} for i, n in enumerate(sizes)]
    rows, found = list(Packed(documents, length, split=split)), []
    for row in rows:
        assert row["segment_ids"][0] == 1
        for segment in range(1, row["segment_ids"].max() + 1):
            inside = row["segment_ids"] == segment
            [document] = set(row["of"][inside])
            assert row["positions"][inside].tolist() == list(range(inside.sum()))
            assert split or inside.sum() == sizes[document]
            found += [(document, at) for at in row["at"][inside]]
    assert found == [(i, at) for i, n in enumerate(sizes) for at in range(n)]
    assert not split or len(rows) == -(-sum(sizes) // length)


def dataset(documents=DOCUMENTS):
    return datasets.Dataset.from_dict({"tokens": documents})


SOURCES = {
    "Hugging Face": dataset,
    "Hugging Face, selected": lambda: dataset(DOCUMENTS[::-1]).select([4, 3, 2, 1, 0]),
    "Hugging Face, transformed": lambda: dataset(
        [[-t for t in d] for d in DOCUMENTS]
    ).with_transform(lambda batch: {"tokens": [np.negative(d) for d in batch["tokens"]]}),
    "Hugging Face, one column of two": lambda: (
        dataset().add_column("text", list("abcde")).with_format("numpy", columns=["tokens"])
    ),
    "Arrow in chunks": lambda: pyarrow.table(
        {"tokens": pyarrow.chunked_array([DOCUMENTS[:3], DOCUMENTS[3:]])}
    ),
    "Grain": lambda: grain.MapDataset.source(DOCUMENTS),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_kind_of_source_packs_alike(name):
    packed, expected = Packed(SOURCES[name](), 3), Packed(DOCUMENTS, 3)
    assert lists(packed, "tokens") == lists(expected, "tokens")
    assert packed.fingerprint == expected.fingerprint


def test_with_lengths_a_row_reads_only_its_own_documents():
    class Recording(list):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    reads = []
    packed = Packed(Recording([[7] * 3] * 1000), 6, lengths=[3] * 1000)
    assert packed[400]["tokens"].tolist() == [7] * 6
    assert reads == [0, 800, 801]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Packed([], 4), "no documents"),
        (lambda: Packed([[], []], 4), "2 documents, and no tokens"),
        (lambda: Packed(["some text"], 4), "'tokens' of document 0 is text.*tokenize it"),
        (lambda: Packed(dataset().add_column("text", list("abcde")), 4), "'text' of each document"),
        (lambda: Packed(dataset([[1], None]), 4), "'tokens' of document 1 is null"),
        (lambda: Packed(dataset().add_column("b", [[1, 2, 3]] * 5), 4), "document 1 need one len"),
        (lambda: Packed(DOCUMENTS, 2, split=False), r"document 0 has 3.*\(2 of 5.*length of 4"),
        (lambda: Packed(DOCUMENTS, 4, lengths=[3]), "for each of the 5 documents"),
        (lambda: Packed(DOCUMENTS, 4, lengths=[3] * 5)[0], "1 has 0 tokens, but was counted as 3"),
        (lambda: Packed([{"positions": [1]}], 4), "adds 'positions'"),
        (lambda: Packed([{"a": [1]}, {"b": [1]}], 4)[0], r"document 1 has the columns \['b'\]"),
        (lambda: Packed([np.uint8([1]), [300]], 4)[0], "do not fit the first document's uint8"),
        (lambda: Packed(iter(DOCUMENTS), 4), "a list_iterator is not that"),
        (lambda: Packed(dataset().to_iterable_dataset(), 4), "IterableDataset is not that"),
    ],
)
def test_bad_documents_are_refused_by_name(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def mixture(weights=(3, 1), seed=0, documents=DOCUMENTS, length=3):
    sources = [Packed(documents, length), Packed([[20] * 30], length)]
    endless = [grain.MapDataset.source(each).shuffle(seed).repeat() for each in sources]
    return grain.MapDataset.mix(endless, weights)


def train(folder, mesh, data, **options):
    with Checkpointer(folder) as checkpoints:
        _, start = checkpoints.restore(0)
        loader = Loader(data, mesh, 4, start_step=start, **options)
        for step, batch, _ in itertools.islice(loader, 2):
            checkpoints.save(step, 0)
            yield batch["tokens"].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": (1, 1)}, r"the mixture's weights was 0\.75:0\.25 and is now 0\.5:0\.5"),
        ({"seed": 1}, "the seeds of Grain's shuffles was 0, 0 and is now 1, 1"),
        ({"documents": [[2, 2, 3], *DOCUMENTS[1:]]}, "the packing was 5 split documents"),
        ({"length": 4}, "rows of 3.*is now .*rows of 4"),
    ],
)
def test_a_resume_with_another_mixture_is_refused(change, message, mesh, tmp_path):
    list(train(tmp_path, mesh, mixture()))
    with pytest.raises(ValueError, match=f"{message}.*allow_data_change=True"):
        list(train(tmp_path, mesh, mixture(**change)))
    resumed = list(train(tmp_path, mesh, mixture(weights=(0.75, 0.25))))
    assert joined(resumed) == [mixture()[index]["tokens"].tolist() for index in range(8, 16)]


def test_a_fingerprint_may_be_added_but_not_changed_or_dropped(mesh, tmp_path):
    list(train(tmp_path, mesh, mixture()))
    list(train(tmp_path, mesh, mixture(), fingerprint="café"))
    for now, options in (('"tea"', {"fingerprint": "tea"}), ("not set", {})):
        with pytest.raises(ValueError, match=f'the fingerprint was "café" and is now {now}'):
            list(train(tmp_path, mesh, mixture(), **options))
    with pytest.raises(TypeError, match="use text, numbers, or lists and dicts of them"):
        Loader(mixture(), mesh, 4, fingerprint={"tokenizer": object()})
