"""A job resumes under a later `spmd`. See tests/stored/README.md."""

import shutil

import pytest
import torch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs

from spmd.torch import Checkpointer, Loader, read_checkpoint
from tests.stored import every_sample, surface

WEIGHT = [[24.125, 12.0625], [43.5, 21.75], [10.625, 5.3125], [26, 13]]
MOMENTUM = [[-9.875, -4.9375], [-14.5, -7.25], [-5.375, -2.6875], [-6, -3]]


@every_sample("torch")
def test_a_checkpoint_gives_back_its_values_and_its_place_in_the_data(sample, mesh, tmp_path):
    model = torch.nn.Linear(2, 4, bias=False).to("xla")
    xs.mark_sharding(model.weight, mesh, ("model", None))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Checkpointer(shutil.copytree(sample, tmp_path / "run")) as checkpoints:
        state, start = checkpoints.restore({"model": model, "optimizer": optimizer, "count": 0})
        assert (start, state["count"], xm.get_rng_state()) == (4, 4, 16662685290733720037)
        assert model.weight.cpu().tolist() == WEIGHT
        assert optimizer.state[model.weight]["momentum_buffer"].cpu().tolist() == MOMENTUM
        assert [optimizer.param_groups[0][name] for name in ("lr", "momentum")] == [1, 0.5]

        same = {"shuffle": True, "epochs": None, "start_step": start}
        with pytest.raises(ValueError, match="seed was 7 and is now 8"):
            Loader(torch.arange(10), mesh, 4, seed=8, **same)
        step, rows, _ = next(iter(Loader(torch.arange(10), mesh, 4, seed=7, **same)))
        assert (step, rows.cpu().tolist()) == (4, [1, 6, 2, 3])
        checkpoints.save(step, state)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["3", "4"]


@every_sample("torch")
def test_a_checkpoint_is_read_as_a_plain_state_dict(sample):
    assert read_checkpoint(sample, part="model")["weight"].tolist() == WEIGHT


@every_sample("torch-names.txt")
def test_every_released_name_is_still_there(sample):
    assert surface.lost(sample, surface.python_names("spmd.torch")) == []
