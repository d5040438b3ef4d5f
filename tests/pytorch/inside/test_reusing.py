"""What is particular to PyTorch in listing checkpoints and starting from them."""

import shutil

import pytest
import torch
import torch_xla.distributed.spmd as xs
from torch import nn

from spmd.torch import Checkpointer, list_checkpoints, load_from
from tests.pytorch.inside.test_stored import MOMENTUM, WEIGHT
from tests.stored import every_sample


@every_sample("torch")
def test_a_released_checkpoint_is_listed_and_loaded_without_a_write(sample, mesh, tmp_path):
    source = shutil.copytree(sample, tmp_path / "source")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    (checkpoint,) = list_checkpoints(source)
    assert (checkpoint.step, checkpoint.leaves["count"]) == (3, ((), "int"))
    assert checkpoint.leaves["model.weight"] == ((4, 2), "float32")
    assert checkpoint.leaves["optimizer.state.0.momentum_buffer"] == ((4, 2), "float32")

    model = nn.Linear(2, 4, bias=False).to("xla")
    xs.mark_sharding(model.weight, mesh, (None, "data"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    state = load_from(source, {"model": model, "optimizer": optimizer, "count": 0})
    assert (state["count"], model.weight.cpu().tolist()) == (4, WEIGHT)
    assert optimizer.state[model.weight]["momentum_buffer"].cpu().tolist() == MOMENTUM
    assert load_from(source, torch.zeros(4, 2), part="model.weight").tolist() == WEIGHT
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def new_state(classes, rate=0.5):
    model = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, classes)})
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), rate)}


def train(state):
    state["model"].head(state["model"].body(torch.ones(2))).sum().backward()
    state["optimizer"].step()


@pytest.fixture
def old(mesh, tmp_path):
    train(state := new_state(2))
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, state)
    return state


def test_an_optimizer_that_is_kept_forgets_only_the_head_that_is_new(old, tmp_path):
    state = new_state(3)
    head = state["model"].head.weight.clone()
    load_from(tmp_path, state, fresh="model.head")
    assert torch.equal(state["model"].body.weight, old["model"].body.weight)
    assert torch.equal(state["model"].head.weight, head)
    train(state)
    steps = [state["optimizer"].state[p]["step"].item() for p in state["model"].parameters()]
    assert steps == [2, 2, 1, 1]


def test_a_fresh_optimizer_keeps_its_own_settings(old, tmp_path):
    state = load_from(tmp_path, new_state(2, rate=0.25), fresh=["optimizer"])
    assert torch.equal(state["model"].head.weight, old["model"].head.weight)
    assert (state["optimizer"].param_groups[0]["lr"], state["optimizer"].state) == (0.25, {})


def test_a_state_that_does_not_fit_is_refused_and_left_as_it_was(old, tmp_path):
    model, tied = new_state(2)["model"], new_state(2)["model"]
    tied.head.weight, before = tied.body.weight, model.body.weight.clone()
    of_the_head = torch.optim.Adam(model.head.parameters())
    for state, options, words in [
        (new_state(3), {}, r"model.head.weight is float32\[2, 2\] there and float32\[3, 2\] here"),
        (model, {}, "body.weight is missing there.* has the parts model, optimizer"),
        ({"model": model, "optimizer": of_the_head}, {}, "is for other groups of parameters"),
        (
            {"model": model, "optimizer": 0},
            {},
            "optimizer is an optimizer in .* a plain value here",
        ),
        (tied, {"part": "model", "fresh": "head"}, "head.weight is to stay fresh, but it is tied"),
        (new_state(2)["model"].half(), {"part": "model"}, "from torch.float32 to torch.float16"),
    ]:
        with pytest.raises(ValueError, match=words):
            load_from(tmp_path, state, **options)
    assert torch.equal(model.body.weight, before)


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_weights_that_are_tied_must_be_equal_in_the_checkpoint(device, old, mesh, tmp_path):
    model = new_state(2)["model"].to(device)
    model.head.weight = model.body.weight
    if device == "xla":
        xs.mark_sharding(model.body.weight, mesh, ("model", None))
    with pytest.raises(ValueError, match=r"body.weight and head.weight are tied here, but differ"):
        load_from(tmp_path, model, part="model")
    load_from(tmp_path, model, part="model", rename={"head": "body"})
    assert model.head.weight is model.body.weight
    assert torch.equal(model.head.weight.cpu(), old["model"].body.weight)
