"""Streams that resume, and columns that stay on the host, with PyTorch's own loaders."""

import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import spmd.torch
from spmd.torch import Loader, Packed, feed, gather
from tests.runtime.stream_claims import ALL, Resuming, StreamClaims, joined

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@pytest.fixture
def framework():
    return spmd.torch


class TestAnyStream(StreamClaims):
    pass


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return {"id": index, "image": torch.rand(3), "name": f"{index}.jpg"}


class TestStatefulDataLoader(Resuming):
    @pytest.mark.parametrize("workers", [0, 2])
    def test_it_resumes_though_nothing_in_it_is_seeded(self, workers, train, warnings):
        def loader(_):
            return StatefulDataLoader(Augmented(), 4, shuffle=True, num_workers=workers)

        seen = joined(train(loader, steps) for steps in (9, 3, None))
        assert seen != ALL
        assert sorted(joined(seen)) == list(range(80))
        assert warnings() == []

    def test_one_over_the_rest_of_the_data_is_not_moved_twice(self, train):
        def rest(start):
            return StatefulDataLoader([{"id": n} for n in range(4 * start, 80)], 4)

        assert train(rest, 3) + train(rest) == ALL


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"collate_fn": default_collate}])
def test_text_passes_and_results_are_gathered_in_order(options, mesh):
    examples = [(torch.tensor(n), f"text {n}") for n in range(7)]
    loader = Loader(examples, mesh, 4, shuffle=True, **options)
    halves, texts = gather(lambda data: ((data[0] / 2).bfloat16(), data[1]), loader)
    assert halves.astype(float).tolist() == [n / 2 for n in range(7)]
    assert texts.tolist() == [text for _, text in examples]


def test_a_data_loader_s_text_passes(mesh):
    names = gather(lambda data: data["name"], feed(DataLoader(Augmented(), 32), mesh))
    assert names.tolist() == [f"{index}.jpg" for index in range(80)]


def test_documents_of_tensors_are_packed(mesh):
    [(_, data, _)] = Loader(Packed([torch.arange(3), torch.arange(1)], 2), mesh, 2)
    assert data["tokens"].tolist() == [[0, 1], [2, 0]]
    assert data["segment_ids"].tolist() == [[1, 1], [1, 2]]
