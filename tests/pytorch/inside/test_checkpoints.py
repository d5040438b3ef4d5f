import os
import shutil
import signal

import numpy as np
import pytest
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
from torch import nn

from spmd.torch import Checkpointer, Loader, read_checkpoint
from spmd.torch._folder import Folder


def new_state(mesh, width=6):
    """Some tensors are split unevenly, some have copies on one host, and some are not split."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 3)
    )
    model.to("xla")
    xs.mark_sharding(model[0].weight, mesh, ("model", None))
    xs.mark_sharding(model[3].weight, mesh, (("data", "model"), None))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1)}


def update(state, data):
    loss = state["model"](data).square().mean()
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return loss


def loader(mesh, start=0, **options):
    return Loader(torch.arange(128.0).reshape(32, 4).sin(), mesh, 8, start_step=start, **options)


def train(mesh, folder, stop=4, **options):
    losses = []
    with Checkpointer(folder, **options) as checkpoints:
        state, start = checkpoints.restore(new_state(mesh))
        for step, data, _ in loader(mesh, start):
            if step == stop:
                break
            loss = update(state, data)
            checkpoints.save(step, state)
            losses.append(loss.item())
    return losses, state


def steps_in(folder):
    return sorted(Folder(str(folder)).committed())


def test_a_resumed_run_has_the_unbroken_runs_dropout_and_weights(mesh, tmp_path):
    torch_xla.manual_seed(1)
    unbroken, _ = train(mesh, tmp_path / "unbroken")
    torch_xla.manual_seed(1)
    before, _ = train(mesh, tmp_path / "broken", stop=2, every=1)
    torch_xla.manual_seed(2)
    after, _ = train(mesh, tmp_path / "broken")
    assert before + after == pytest.approx(unbroken, rel=1e-5)
    assert len(after) == 2
    weights = [read_checkpoint(tmp_path / name, part="model") for name in ("unbroken", "broken")]
    # The bias before a BatchNorm has a gradient of mere rounding, which Adam magnifies.
    torch.testing.assert_close(weights[0]["3.weight"], weights[1]["3.weight"])


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_the_plain_state_dict_holds_every_value_and_only_the_last_steps_stay(
    mesh, tmp_path, scheme
):
    _, state = train(mesh, f"{scheme}{tmp_path}", every=1, keep=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "3"]
    saved = read_checkpoint(f"{scheme}{tmp_path}")
    live = state["optimizer"].state_dict()
    same = {"rtol": 0, "atol": 0, "check_device": False}
    torch.testing.assert_close(saved["model"], dict(state["model"].state_dict()), **same)
    torch.testing.assert_close(saved["optimizer"]["state"], live["state"], **same)
    assert saved["optimizer"]["param_groups"] == live["param_groups"]


def test_bare_tensors_and_plain_values_come_back(mesh, tmp_path):
    def state(value, history):
        split = torch.full((4, 2), value, dtype=torch.bfloat16).to("xla")
        xs.mark_sharding(split, mesh, ("data", None))
        whole = torch.tensor(value).to("xla")
        return {"tensors": (split, whole), "history": history, "best": np.float32(value)}

    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(6, state(3.0, [1.5, "two"]))
    with Checkpointer(tmp_path) as checkpoints:
        restored, start = checkpoints.restore(state(0.0, []))
    assert (start, restored["history"], restored["best"]) == (7, [1.5, "two"], 3.0)
    assert [tensor.cpu().sum().item() for tensor in restored["tensors"]] == [24, 3]


def test_a_step_that_was_never_committed_is_ignored_and_then_replaced(mesh, tmp_path):
    train(mesh, tmp_path, stop=3, every=1)
    (tmp_path / "2" / "commit.json").unlink()
    (tmp_path / "2" / "tensors" / "__0_0.distcp").write_bytes(b"cut short")
    (tmp_path / "99").mkdir()
    losses, _ = train(mesh, tmp_path)
    assert len(losses) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "3", "99"]


def test_only_checkpoints_that_were_written_here_are_removed(mesh, tmp_path):
    def files(folder):
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    train(mesh, other := tmp_path / "other", stop=2, every=1)
    shutil.copytree(other / "0", (run := tmp_path / "run") / "00")
    (run / "1").symlink_to(other / "1")
    (run / "0").mkdir()
    (run / "0/commit.json").write_text("{}")
    before = files(tmp_path)
    losses, _ = train(mesh, run, every=1, keep=1)
    assert len(losses) == 2
    assert sorted(path.name for path in run.iterdir()) == ["0", "00", "1", "3"]
    assert before.items() <= files(tmp_path).items()


def test_a_write_that_fails_is_raised_and_commits_nothing(mesh, tmp_path, monkeypatch):
    train(mesh, tmp_path, stop=1)
    monkeypatch.setattr(Folder, "commit", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
    with pytest.raises(OSError, match=r"could not write .*/3: .*No space left"):
        train(mesh, tmp_path, keep=1)
    assert steps_in(tmp_path) == [0]


@pytest.mark.parametrize("trains_first", [False, True])
def test_sigterm_in_an_evaluation_never_saves_weights_under_an_older_step(
    mesh, tmp_path, trains_first
):
    def run():
        with Checkpointer(tmp_path) as checkpoints:
            for step, data, _ in loader(mesh):
                update(state, data)
                if not trains_first:
                    checkpoints.save(step, state)
                if step == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                    evaluated.extend(loader(mesh))
                if trains_first:
                    checkpoints.save(step, state)

    state, evaluated = new_state(mesh), []
    with pytest.raises(SystemExit):
        run()
    assert (steps_in(tmp_path), len(evaluated)) == ([1], 4 if trains_first else 0)
    assert read_checkpoint(tmp_path)["optimizer"]["state"][0]["step"] == 2


def test_a_last_state_that_has_moved_on_is_an_error_and_not_a_wrong_checkpoint(tmp_path):
    checkpoints, weight = Checkpointer(tmp_path), torch.zeros(2).to("xla")
    checkpoints.save(0, {"weight": weight})
    weight += 1
    with pytest.raises(RuntimeError, match="step 0 was donated or overwritten"):
        checkpoints.close()
    assert steps_in(tmp_path) == []


def test_another_model_or_data_order_is_refused(mesh, tmp_path):
    train(mesh, tmp_path, stop=1)
    with Checkpointer(tmp_path) as checkpoints:
        with pytest.raises(ValueError, match=r"model.0.weight is \[6, 4\] there and \[8, 4\] here"):
            checkpoints.restore(new_state(mesh, width=8))
        with pytest.raises(
            ValueError, match=r"\['model', 'optimizer'\] there and \['model'\] here"
        ):
            checkpoints.restore({"model": new_state(mesh)["model"]})
        _, start = checkpoints.restore(new_state(mesh))
        with pytest.raises(ValueError, match="seed was 0 and is now 1"):
            loader(mesh, start, seed=1)


def test_a_state_that_could_not_be_read_back_is_refused_at_its_first_step(tmp_path):
    with (
        Checkpointer(tmp_path) as checkpoints,
        pytest.raises(TypeError, match="log is a PosixPath"),
    ):
        checkpoints.save(0, {"log": tmp_path})


def test_reading_what_is_not_there_says_what_is(mesh, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        read_checkpoint(tmp_path)
    train(mesh, tmp_path, stop=1)
    with pytest.raises(FileNotFoundError, match=r"only steps \[0\]"):
        read_checkpoint(tmp_path, step=5)
    with pytest.raises(ValueError, match=r"has the parts \['model', 'optimizer'\]"):
        read_checkpoint(tmp_path, part="weights")
